-- One token bucket for the fleet, from which this instance tops up its stock.
--
-- A token is in the bucket, in a stock, or spent. Whatever the last 10 s have spent, plus every stock, never comes to
-- more than the burst and 10 s of the rate; so no 10 s can admit more, however the stocks are spent.
--
-- Instances of version 0.1.0 run their own script on a name's hash. It keeps the fields that it does not know, but does
-- not bring them up to date.

local WINDOW, SLOT = 10000, 100
-- A stock aims to last this long, which rides out one exchange that times out.
local COVER = 700
-- One exchange's worth, and a little more.
local ROUND = 250

-- These are of the report in hand. `logged` has what it adds to each slot.
local rate, burst, unit, allowance, logged

-- Recent spending is kept by slot, as parts of the allowance, so that a new rate does not inherit the old one's amounts.
local function log(part, at)
  if part ~= 0 then
    local slot = math.floor(at / SLOT)
    state.recent, state.newest = state.recent + part, math.max(state.newest or 0, slot)
    logged['t:' .. slot] = (logged['t:' .. slot] or 0) + part
  end
end

-- The fields and values of the slots that have been added to.
local function pending_slots()
  local names, fields = {}, {}
  for name in pairs(logged) do
    names[#names + 1] = name
  end
  for place, part in ipairs(#names > 0 and redis.call('HMGET', key, unpack(names)) or {}) do
    fields[2 * place - 1], fields[2 * place] = names[place], tostring((part or 0) + logged[names[place]])
  end
  return fields
end

local function forget_old_slots()
  local oldest, names = math.floor((now - WINDOW) / SLOT), {}
  if math.abs(state.recent) < 1e-9 and (state.newest or 0) < state.oldest then
    state.recent = 0
  else
    for slot = state.oldest, math.min(oldest - 1, state.oldest + WINDOW / SLOT + 1) do
      names[#names + 1] = 't:' .. slot
    end
  end
  for place, part in ipairs(#names > 0 and redis.call('HMGET', key, unpack(names)) or {}) do
    if part then
      state.recent, removed[#removed + 1] = state.recent - part, names[place]
    end
  end
  state.oldest = oldest
end

-- The stocks are part of the burst, but the bucket must be able to gather what is drawn between two exchanges. In a
-- shortage that is on top of its reserve, and every token that an instance's lateness spills is a call refused.
local function capacity(stocks)
  return math.max(burst - stocks, (sum('short') > 0 and 5 or 2) * ROUND * rate + math.min(state.unit, WINDOW * rate))
end

-- Starts a bucket with what this instance knows of the last. `spilled` is what time has added beyond the burst.
local function begin()
  state.born, state.first_level = now, report.pool + report.since * rate
  state.level = math.min(state.first_level, burst)
  state.spilled = state.first_level - state.level
end

-- Redis has lost the bucket that this instance knew. Each instance says what the new one could have had at its birth,
-- and the least of those is right, in whatever order they come. What they have `spent` meanwhile is charged as ever, but
-- first against what the bucket could not hold.
local function restore(spent)
  local first_level = report.pool + (report.since - (now - state.born)) * rate
  local excess = math.max(0, (state.first_level or burst) - first_level)
  local paid = math.min(state.spilled or 0, excess + math.max(spent, 0))
  state.first_level = (state.first_level or burst) - excess
  state.level, state.spilled = state.level - excess + paid, (state.spilled or 0) - paid
end

-- Takes out the members that have gone, and finds the largest cost.
local function sweep_members()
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
end

-- Books what this instance has spent. Returns that, and what has come back to the bucket.
local function settle(stock)
  -- A server that starts from an old copy of its data has lost the bucket as surely as one that starts with none.
  if previous and report.born == state.born and previous.serial < report.answered and now - previous.at > report.silence then
    begin()
  end
  local away, is_lost = report.away, report.born > 0 and report.born ~= state.born
  if previous and is_lost and previous.serial < report.answered then
    previous = nil
  end
  local spent = report.spent - (previous and previous.spent or report.acknowledged)
  if is_lost then
    restore(previous and 0 or spent)
    away = now - state.born > report.silence and math.min(away, now - state.born) or 0
  end

  -- What was in the stock and is neither there nor spent comes back. It is negative for tokens that never came from the
  -- bucket: a debt from settling, or what the instance gave itself while on its own.
  local returned = (previous and previous.parts.stock or 0) - spent - stock
  local most = capacity(math.max(sum('stock'), 0) + stock)
  state.level = math.min(state.level + returned, math.max(math.min(state.level, burst), most))
  -- The stocks from a higher rate are all of the new burst. More would fill the 10 s early, and stall the rest of them.
  if previous and allowance < previous.allowance - 1 then
    state.level = math.min(state.level, math.max(burst - math.max(sum('stock'), 0) - stock, 0))
  end
  -- Its share of the time away was its to spend, though the bucket could not hold that much for it.
  state.level = state.level + math.min(math.max(-state.level, 0), report.share * rate * away)

  -- It counts from when the last of it was spent. From now, each token would hold its room for an exchange longer, which
  -- a small burst cannot make up for. After a time away, nobody knows when the rest was spent, so it is spread evenly.
  local steps = math.max(1, math.ceil(report.away / (2 * ROUND)))
  for step = 0, math.min(steps, WINDOW / (2 * ROUND)) - 1 do
    log(spent / steps / allowance, now - math.min(math.max(step * 2 * ROUND, report.spent_ago), WINDOW - 2 * ROUND))
  end
  return spent, returned, is_lost or report.away > 0
end

-- Where a key is at rest, its next calls find a first stock and go on at an equal part of the rate for a round at
-- most. The 10 s keep room for that, but never so much that the members lose half the burst or a tenth of the rate.
local function room_for_newcomers(members)
  local absent = report.is_key * math.max(report.instances - members, 0)
  local each = math.floor(report.first_stock + ROUND * rate / report.instances)
  return math.min(absent * each, allowance - math.max(burst / 2, 0.9 * WINDOW * rate))
end

-- Returns this instance's new entry, the tokens that it gets, the most that it may keep, and its pace.
local function top_up(stock, stocks, pool, spent, returned, is_returning)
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
  local best_pace = math.max(pace, rate - (weights - weight))

  local among = math.max(members, report.instances, 2)
  local shortage = sum('short') > 0
  local idle = report.idle > math.max(8 * ROUND, 2 * unit / rate)

  -- A key in use is no worse off than one at rest.
  local idle_part = math.max(1 / (2 * among), report.is_key * math.min(report.first_stock / burst, 1 / among))
  local target = math.max(unit, report.demand * COVER, report.queued, shortage and 0 or math.min(pool, burst) * idle_part)
  -- A stock counts against the 10 s as if it were spent, so in a shortage nobody holds more than its part of the bucket
  -- and of the tokens to come.
  if shortage then
    target = math.min(target, math.max(unit, best_pace * COVER + math.min(pool, burst) * pace / rate))
  end
  target = math.ceil(target / unit) * unit
  -- Idle stocks make way if they are more than busy instances can spare.
  if idle and shortage and stocks - stock + unit > 400 * rate then
    target = 0
  end

  -- In a shortage, only what those with credit leave in the bucket is free for all.
  local reserve = (shortage and ROUND * rate or 0) + (sum('owed') > 0 and state.unit or 0)
  local available = math.min(state.level, allowance * (1 - state.recent) - stocks - room_for_newcomers(members))
  -- One that has less credit than the others who wait leaves them a unit, or the last to report would seldom find one.
  local is_next = credit * sum('owed') > sum('claim') - 0.01
  local on_credit = credit > 0 and math.min(credit + unit, state.level - (is_next and 0 or state.unit)) or 0
  local allowed = math.min(available, math.max(state.level - reserve, on_credit, 0))
  -- The others may be about to report what they have spent on their own.
  if is_returning then
    allowed = math.min(allowed, state.level * report.share)
  end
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

  local short = now - short_at < 4 * ROUND and 1 or nil
  local owed = short_at == now and credit > 0 and 1 or nil
  local claim = owed and credit
  local member = {
    parts = { members = 1, stock = stock, weight = weight, share = share, short = short, owed = owed, claim = claim },
    spent = report.spent,
    credit = credit,
    short_at = short_at,
    spare = math.max(0, stock - math.ceil(report.demand * COVER - 0.01)),
    unit = unit,
    allowance = allowance,
  }
  return member, grant, keep, best_pace
end

-- The hash outlives the time that the bucket takes to fill, so that instances which come later find what has been spent.
local function time_to_live()
  if report.is_key == 1 and sum('members') == 0 then
    return math.max((burst - state.level) / rate, (state.newest or 0) * SLOT + WINDOW - now, state.pause_ends - now)
  end
  local spare = report.is_key == 1 and math.max(report.silence, state.pause_ends - now) or 60000
  return spare + (burst - math.min(state.level, 0)) / rate
end

return serve(function()
  rate, burst, unit, logged = report.rate, report.burst, report.unit, {}
  allowance = burst + WINDOW * rate
  if is_new then
    state.unit, state.pause_ends, state.recent, state.oldest = unit, 0, 0, math.floor((now - WINDOW) / SLOT)
    begin()
  end
  forget_old_slots()
  state.level = math.min(state.level + elapsed * rate, capacity(sum('stock')))
  count(previous, -1)
  sweep_members()

  local stock, debt = math.max(report.stock, 0), math.max(-report.stock, 0)
  local spent, returned, is_returning = settle(stock)
  local stocks = math.max(sum('stock'), 0) + stock
  local pool = math.min(state.level + stocks, math.max(burst, stocks))
  local member, grant, keep, pace = nil, 0, 0, rate
  if report.leaves == 0 then
    member, grant, keep, pace = top_up(stock, stocks, pool, spent, returned, is_returning)
  end
  count(member, 1)
  -- `now` is rounded down, and a server's pause must not end early.
  state.pause_ends = math.max(state.pause_ends, report.hint > 0 and now + 1 + report.hint or now)
  save(member, pending_slots(), time_to_live())

  local parts = member and member.parts or { share = 0.5 }
  return {
    tostring(grant + debt),
    tostring(keep),
    tostring(parts.share),
    tostring(pace),
    tostring(math.min(math.min(report.demand, pace) * COVER, burst)),
    tostring(pool),
    state.born,
    state.pause_ends - now,
    parts.short or 0,
  }
end)
