-- One token bucket for the fleet, from which this instance tops up its stock.
--
-- A token is in the bucket, in a stock, or spent. Whatever the last 10 s have spent, plus every stock, never comes to
-- more than the burst and 10 s of the rate; so no 10 s can admit more, however the stocks are spent.

local WINDOW, SLOT = 10000, 100
-- A stock aims to last this long, which rides out one exchange that times out.
local COVER = 700
-- One exchange's worth, and a little more.
local ROUND = 250

local rate, burst, unit = report.rate, report.burst, report.unit
local allowance = burst + WINDOW * rate
if is_new then
  state.born, state.level, state.unit, state.pause_ends = now, burst, unit, 0
  state.recent, state.oldest = 0, math.floor((now - WINDOW) / SLOT)
end

-- Recent spending is kept by slot, as parts of the allowance, so that a new rate does not inherit the old one's amounts.
local oldest = math.floor((now - WINDOW) / SLOT)
for slot = state.oldest, math.min(oldest - 1, state.oldest + WINDOW / SLOT + 1) do
  local part = redis.call('HGET', key, 't:' .. slot)
  if part then
    state.recent = state.recent - part
    redis.call('HDEL', key, 't:' .. slot)
  end
end
state.oldest = oldest

local function log(part, at)
  if part ~= 0 then
    state.recent = state.recent + part
    redis.call('HINCRBYFLOAT', key, 't:' .. math.floor(at / SLOT), part)
  end
end

-- The stocks are part of the burst, but the bucket must be able to gather what is drawn between two exchanges.
local function capacity(stocks)
  return math.max(burst - stocks, 2 * ROUND * rate + math.min(state.unit, WINDOW * rate))
end
state.level = math.min(state.level + elapsed * rate, capacity(sum('stock')))

count(previous, -1)
local largest
sweep(function(member, gone)
  largest = math.max(largest or 0, gone and 0 or member.unit)
  if gone then
    -- For the 10 s bound, all its stock may have been spent. What it had no demand for goes back to the bucket, or each
    -- restart would cost a daily quota a large part of what is left.
    log(member.parts.stock / member.allowance, now)
    state.level = state.level + member.spare
  end
end)
state.unit = math.max(largest or state.unit, unit)

-- If Redis has lost the bucket, it is no fuller than this instance last saw it, plus what has come since.
if report.born > 0 and report.born ~= state.born then
  state.level = math.min(state.level, report.pool + report.away * rate - sum('stock'))
end

-- What was in the stock and is neither there nor spent comes back. It is negative for tokens that never came from the
-- bucket: a debt from settling, or what the instance gave itself while on its own.
local stock, debt = math.max(report.stock, 0), math.max(-report.stock, 0)
local spent = report.spent - (previous and previous.spent or report.acknowledged)
local returned = (previous and previous.parts.stock or 0) - spent - stock
local stocks = math.max(sum('stock'), 0) + stock
state.level = math.min(state.level + returned, math.max(state.level, capacity(stocks)))
-- Its share of the time away was its to spend, though the bucket could not hold that much for it.
state.level = state.level + math.min(math.max(-state.level, 0), report.share * rate * report.away)

-- After a time away, nobody knows when it was spent, so it is spread evenly.
local steps = math.max(1, math.ceil(report.away / (2 * ROUND)))
for step = 0, math.min(steps, WINDOW / (2 * ROUND)) - 1 do
  log(spent / steps / allowance, now - step * 2 * ROUND)
end

-- Each instance is due its demand, as far as `by_demand` of the rate goes, and an equal part of the rest.
local weight = math.min(report.demand, rate)
local weights, members = math.max(sum('weight'), 0) + weight, sum('members') + 1
local function due(by_demand, among)
  local whole = math.max(weights / by_demand, rate)
  return weight / whole + (1 - weights / whole) / among
end

-- Credit is what it is due and has not drawn. While any is left it may draw a whole unit, and then waits its turn.
local pace = due(0.98, members) * rate
local credit = previous and previous.credit + (now - previous.at) * pace + returned or ROUND * pace
credit = math.min(credit, unit + 2 * ROUND * pace)

local among = math.max(members, report.instances, 2)
local pool = math.min(state.level + stocks, burst)
local shortage = sum('short') > 0
local idle = report.idle > math.max(8 * ROUND, 2 * unit / rate)

local target = math.max(unit, report.demand * COVER, report.queued, shortage and 0 or pool / (2 * among))
target = math.ceil(target / unit) * unit
-- Idle stocks make way if they are more than busy instances can spare.
if idle and shortage and stocks - stock + unit > 400 * rate then
  target = 0
end

-- In a shortage, only what those with credit leave in the bucket is free for all.
local reserve = (shortage and ROUND * rate or 0) + (sum('owed') > 0 and state.unit or 0)
local available = math.min(state.level, allowance * (1 - state.recent) - stocks)
local allowed = math.min(available, math.max(state.level - reserve, credit > 0 and credit + unit or 0))
-- Whole units only: parts of one, spread over many stocks, would admit nothing.
local grant = math.max(0, math.min(target, math.floor((stock + allowed) / unit + 1e-9) * unit) - stock)
stock, state.level, credit = stock + grant, state.level - grant, math.max(credit - grant, -unit)

local keep = math.min(target, math.max(0, stock + math.min(0, available)))
local short_at = previous and previous.short_at or 0
if not idle and stock < math.max(unit, report.demand * ROUND) then
  short_at = now
  -- What is left of a unit, if it serves nobody here, may complete one elsewhere.
  if stock < unit and spent == 0 and report.stuck == 1 then
    keep = 0
  end
end

-- The shares for an outage add up to no more than the whole, but for a floor that leaves no instance with nothing. The
-- first report after a loss sees too few of the others to tell.
local share = previous and due(0.9, among) or math.min(report.share, 0.95)
share = math.max(math.min(share, 1 - sum('share')), 0.05 / among)

-- `now` is rounded down, and a server's pause must not end early.
state.pause_ends = math.max(state.pause_ends, report.hint > 0 and now + 1 + report.hint or now)

local short = now - short_at < 4 * ROUND and 1 or nil
local owed = short_at == now and credit > 0 and 1 or nil
local member = {
  parts = { members = 1, stock = stock, weight = weight, share = share, short = short, owed = owed },
  spent = report.spent,
  credit = credit,
  short_at = short_at,
  spare = math.max(0, stock - math.ceil(report.demand * COVER - 0.01)),
  unit = unit,
  allowance = allowance,
}
count(member, 1)
-- The key outlives the time that the bucket takes to fill, so that a fleet which restarts finds what it has spent.
save(member, 60000 + (burst - math.min(state.level, 0)) / rate)

local unclaimed = rate - (weights - weight)
return {
  tostring(grant + debt),
  tostring(keep),
  tostring(share),
  tostring(math.max(pace, unclaimed)),
  tostring(pool),
  state.born,
  state.pause_ends - now,
}
