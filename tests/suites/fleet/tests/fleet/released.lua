-- The script that version 0.1.0 runs for a circuit. It stands for instances that are out there, so never edit it.

-- What both scripts start with: the report, the clock, the state and its members. Times are in milliseconds.
--
-- Everything about one name is in one hash. The state holds sums over the members, which each report corrects by its
-- own part. Once a second the sums are made afresh without the members that have fallen silent, so a report costs the
-- same on average however many members there are.

local SWEEP_EVERY = 1000
local SILENCE = 3000

local key, id, text = KEYS[1], ARGV[1], ARGV[2]
local report = {}
for i = 3, #ARGV, 2 do
  report[ARGV[i]] = tonumber(ARGV[i + 1])
end

local stored = redis.call('HMGET', key, 'state', 'i:' .. id)
local state, previous = stored[1] and cjson.decode(stored[1]), stored[2] and cjson.decode(stored[2])
-- A request that timed out can still arrive, after a newer one.
if previous and previous.serial >= report.serial then
  return redis.error_reply('STALE a newer report has come first')
end

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local is_new = not state
state = state or { at = now, skew = 0, swept = now, sums = {} }
-- If the server's clock has gone back, time goes on from where it was.
state.skew = math.max(state.skew, state.at - now)
now = now + state.skew
local elapsed = now - state.at
state.at = now

local function sum(name)
  return state.sums[name] or 0
end

-- Adds a member's parts to the sums, or takes them out. Those from another epoch are in no sum.
local function count(member, sign)
  if member and member.epoch == state.epoch then
    for name, part in pairs(member.parts) do
      state.sums[name] = sum(name) + sign * part
    end
  end
end

-- Call it while this member is out of the sums. `visit` gets each other member, and whether it has gone.
local function sweep(visit)
  if now - state.swept < SWEEP_EVERY then
    return
  end
  state.swept, state.sums = now, {}
  local fields = redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    if fields[i]:sub(1, 2) == 'i:' and fields[i] ~= 'i:' .. id then
      local member = cjson.decode(fields[i + 1])
      local gone = now - member.at > SILENCE
      if gone then
        redis.call('HDEL', key, fields[i])
      else
        count(member, 1)
      end
      visit(member, gone)
    end
  end
end

local function save(member, time_to_live)
  member.at, member.serial = now, report.serial
  redis.call('HSET', key, 'state', cjson.encode(state), 'i:' .. id, cjson.encode(member))
  redis.call('PEXPIRE', key, string.format('%d', math.min(time_to_live, 2 ^ 42)))
end

-- One circuit for the fleet: pools this instance's window with the others', and decides on breaks and probes.
--
-- Each change of state starts an epoch, and each operator's order has a stamp; both are times, so the greater is the
-- newer. An instance repeats the last that it knows of each, which restores them if Redis has lost them.

-- A lease lasts at least this long, and ends this long after its holder's last report.
local LEASE = 1500
-- A holder's own permit ends this much before its lease, so that a probe is reported before the lease can move.
local MARGIN = 600

if is_new then
  state.epoch, state.open, state.break_ends, state.failed_probes, state.streak = 0, 0, 0, 0, 0
  state.order = { stamp = 0, force = 0, ends = 0, reason = '' }
end
count(previous, -1)
sweep(function() end)

local function turn(epoch, open, break_ends, failed_probes)
  state.epoch, state.open, state.break_ends, state.failed_probes = epoch, open, break_ends, failed_probes
  state.sums, state.streak, state.lease, state.last_prober = {}, 0, nil, nil
end

local function start_break(failed_probes)
  local length = math.min(report.open_for * 2 ^ failed_probes, report.max_open_for)
  turn(math.max(now, state.epoch + 1), 1, now + length, failed_probes)
end

if report.epoch > state.epoch then
  turn(report.epoch, report.open, report.break_ends, report.failed_probes)
end
if report.stamp > state.order.stamp then
  state.order = { stamp = report.stamp, force = report.force, ends = report.force_ends, reason = text }
  if report.stamp > state.epoch then
    turn(report.stamp, 0, 0, 0)
  end
end
local forced = state.order.force ~= 0 and (state.order.ends == 0 or now < state.order.ends)

-- An instance votes for a rule if its own outcomes, however few, point that way, or if its own circuit is open.
local function vote(condition)
  return (condition or report.own_open == 1) and 1 or nil
end
local calls, failures, slow = report.calls, report.failures, report.slow
local member = {
  epoch = report.epoch,
  successes = report.successes,
  streak = report.streak,
  asked_at = previous and previous.asked_at or nil,
  parts = {
    calls = calls,
    failures = failures,
    slow = slow,
    voters = vote(calls > 0),
    open = vote(false),
    any_failure = vote(failures > 0),
    last_failed = vote(failures > 0 and report.streak > 0),
    failing = vote(failures > 0 and failures / calls >= report.failure_ratio),
    lagging = vote(slow > 0 and slow / calls >= report.slow_ratio),
  },
}
local current = member.epoch == state.epoch
count(member, 1)

local function most(votes)
  return sum(votes) >= 2 and 2 * sum(votes) > sum('voters')
end

-- Adds to the failures since the last success anywhere, and says whether there are new ones.
local function extend_streak()
  local before = previous and previous.epoch == member.epoch and previous
  local new = member.streak
  if before and member.successes == before.successes then
    new = math.max(0, new - before.streak)
  elseif before or calls > failures then
    state.streak = 0
  end
  if state.streak == 0 then
    state.streak_began = now
  end
  state.streak = state.streak + new
  return new > 0
end

-- The rules of a local circuit on the pooled outcomes, each only if most instances vote for it. 0 turns a rule off.
local function should_open()
  local function reaches(value, limit)
    return limit > 0 and value >= limit
  end
  local run = extend_streak() and most('last_failed')
  local outage = math.min(state.streak, sum('failures')) >= report.min_calls
    and reaches(now - state.streak_began, report.outage_after)
  return most('open')
    or run and (outage or reaches(state.streak, report.consecutive_failures))
    or sum('calls') >= report.min_calls
      and (
        most('failing') and reaches(sum('failures') / sum('calls'), report.failure_ratio)
        or most('lagging') and reaches(sum('slow') / sum('calls'), report.slow_ratio)
        or most('any_failure') and reaches(sum('failures'), report.failure_count)
      )
end

-- After the break, the lease goes to an instance that has just refused a call, for long enough to see its next.
local function manage_lease()
  local lease = state.lease
  if lease and lease.holder == id then
    lease.seen = now
    if report.probing == 1 then
      -- A probe that hangs keeps the lease for one `open_for`.
      lease.used = lease.used or now
      lease.ends = lease.used + LEASE + report.open_for
    end
  end
  if lease and (now >= lease.ends or now - lease.seen > LEASE) then
    if lease.used then
      state.last_prober, state.stands_back_until = lease.holder, now + LEASE
    end
    lease = nil
  end
  if report.wants_probe == 1 then
    local gap = member.asked_at and now - member.asked_at
    member.asked_at = now
    if state.last_prober == id and now < state.stands_back_until then
      -- The fault may be this instance's own, so the others get the first chance.
    elseif not lease then
      lease = { holder = id, seen = now, ends = now + LEASE + 2 * (gap or 0) }
    elseif gap and lease.holder ~= id and not lease.used then
      -- A quiet holder does not keep a busy instance waiting.
      lease.ends = math.min(lease.ends, now + math.max(LEASE, 4 * gap))
    end
  end
  state.lease = lease
end

if current and state.open == 0 then
  if should_open() and not forced then
    start_break(0)
  end
elseif current and report.probes_passed == 1 then
  turn(math.max(now, state.epoch + 1), 0, 0, 0)
elseif current and report.probe_failed == 1 and state.lease and state.lease.holder == id then
  start_break(state.failed_probes + 1)
  state.last_prober, state.stands_back_until = id, state.break_ends + math.max(LEASE, report.open_for / 2)
elseif current and now >= state.break_ends then
  manage_lease()
end

local HOUR = 3600000
save(member, (forced and 24 * HOUR or HOUR / 6) + math.max(0, state.break_ends - now))

local lease, order = state.lease, state.order
local permit = lease and lease.holder == id and math.min(lease.ends - now, LEASE) - MARGIN or 0
return {
  now,
  math.max(permit, 0),
  { state.epoch, state.open, state.break_ends, state.failed_probes },
  { order.stamp, order.force, order.ends, order.reason },
}
