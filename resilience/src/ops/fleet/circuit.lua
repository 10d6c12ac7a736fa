-- One circuit for the fleet: pools this instance's window with the others', and decides on breaks and probes.
--
-- Each change of state starts an epoch, and each operator's order has a stamp; both are times, so the greater is the
-- newer. An instance repeats the last that it knows of each, which restores them if Redis has lost them.
--
-- Instances of version 0.1.0 run their own script on the same hash. It keeps the fields that it does not know, but does
-- not bring them up to date, so each of those may be missing or left from an earlier outage.

-- A lease lasts at least this long, and ends this long after its holder's last report.
local LEASE = 1500
-- A holder's own permit ends this much before its lease, so that a probe is reported before the lease can move.
local MARGIN = 600
local HOUR = 3600000

-- These are of the report in hand.
local member, turn_length

local function turn(epoch, open, break_ends, failed_probes)
  state.epoch, state.open, state.break_ends, state.failed_probes = epoch, open, break_ends, failed_probes
  state.sums, state.streak, state.lease, state.last_prober = {}, 0, nil, nil
end

-- An instance votes for a rule if its own outcomes, however few, point that way, or if its own circuit is open.
local function vote(condition)
  return (condition or report.own_open == 1) and 1 or nil
end

local function new_member()
  local calls, failures, slow = report.calls, report.failures, report.slow
  return {
    epoch = report.epoch,
    successes = report.successes,
    streak = report.streak,
    repeats = report.repeats,
    began_break = previous and previous.began_break or nil,
    asked_at = previous and previous.asked_at or nil,
    parts = {
      calls = calls,
      failures = failures,
      slow = slow,
      voters = vote(calls > 0),
      open = vote(false),
      -- Its last call failed, too long ago for the window. That is a vote only on a run of failures.
      failed_earlier = calls == 0 and report.streak > 0 and report.own_open == 0 and 1 or nil,
      any_failure = vote(failures > 0),
      last_failed = vote(failures > 0 and report.streak > 0),
      failing = vote(failures > 0 and failures / calls >= report.failure_ratio),
      lagging = vote(slow > 0 and slow / calls >= report.slow_ratio),
    },
  }
end

local function most(votes, more)
  local ayes = sum(votes) + (more or 0)
  return ayes >= 2 and 2 * ayes > sum('voters') + (more or 0)
end

local function start_break(failed_probes)
  local length = math.min(report.open_for * 2 ^ failed_probes, report.max_open_for)
  turn(math.max(now, state.epoch + 1), 1, now + length, failed_probes)
  member.began_break = state.epoch
end

-- Pools the refusals of the outage. The instance that began a break shortens it as they mount.
local function follow_refusals()
  if state.open == 0 then
    state.refused = 0
    return
  end
  member.refused = report.refused
  state.refused = (state.refused or 0) + math.max(0, report.refused - (previous and previous.refused or 0))
  local excess = state.break_ends - math.max(now, state.epoch + report.open_for)
  if report.follows == 1 and member.began_break == state.epoch and excess > 0 then
    state.break_ends = state.break_ends - excess
    state.stands_back_until = state.last_prober and state.stands_back_until - excess
  end
end

-- Adds to the failures since the last success anywhere, and says whether there are new ones.
local function extend_streak()
  local before = previous and previous.epoch == member.epoch and previous
  local new, repeats = member.streak, member.repeats
  if before and member.successes == before.successes then
    new, repeats = math.max(0, new - before.streak), math.max(0, repeats - before.repeats)
  elseif before or report.calls > report.failures then
    state.streak = 0
  end
  if state.streak == 0 then
    state.streak_began = now
  end
  if state.streak == 0 or state.repeats_since ~= state.streak_began then
    state.repeats, state.repeats_since = 0, state.streak_began
  end
  state.streak, state.repeats = state.streak + new, state.repeats + repeats
  return new > 0
end

-- The rules of a local circuit on the pooled outcomes, each only if most instances vote for it. 0 turns a rule off.
local function should_open()
  local function reaches(value, limit)
    return limit > 0 and value >= limit
  end
  local run = extend_streak() and most('last_failed', sum('failed_earlier'))
  local outage = state.streak >= report.min_calls
    and state.streak - state.repeats >= math.min(report.min_calls, 3)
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

-- Where breaks are short, waiting for a quiet holder's lease to end costs more than the second probe that this may let in.
local function may_take_over(lease, gap)
  local is_unused = lease.holder ~= id and lease.given and not lease.used
  return report.follows == 1 and is_unused and now - lease.given >= math.max(turn_length, 2 * gap)
end

-- After the break, the lease goes to an instance that has just refused a call, for long enough to see its next.
local function manage_lease()
  local lease = state.lease
  if lease and lease.holder == id then
    lease.seen = now
    if report.probing == 1 then
      -- A probe that hangs keeps the lease for one `open_for`.
      lease.used, state.probed_at = lease.used or now, now
      lease.ends = lease.used + LEASE + report.open_for
    end
  end
  if lease and (now >= lease.ends or now - lease.seen > LEASE) then
    if lease.used then
      state.last_prober, state.stands_back_until = lease.holder, now + turn_length
    end
    lease = nil
  end
  if report.wants_probe == 1 then
    local gap = member.asked_at and now - member.asked_at
    member.asked_at = now
    if state.last_prober == id and now < state.stands_back_until then
      -- The fault may be this instance's own, so the others get the first chance.
    elseif not lease or gap and may_take_over(lease, gap) then
      lease = { holder = id, given = now, seen = now, ends = now + LEASE + 2 * (gap or 0) }
    elseif gap and lease.holder ~= id and not lease.used then
      -- A quiet holder does not keep a busy instance waiting.
      lease.ends = math.min(lease.ends, now + math.max(LEASE, 4 * gap))
    end
  end
  state.lease = lease
end

-- After the break. Instances restore what they still know of, so a key need not be kept for long.
local function time_to_live(forced)
  if report.is_key == 1 then
    return report.silence + state.open * HOUR / 60
  end
  return forced and 24 * HOUR or HOUR / 6
end

return serve(function()
  -- How long an instance that wants to probe waits for another's turn. A young outage is worth no more than two exchanges.
  turn_length = report.follows == 1 and math.min(math.max(400, report.outage_age / 20), LEASE) or LEASE
  if is_new then
    state.epoch, state.open, state.break_ends, state.failed_probes, state.streak = 0, 0, 0, 0, 0
    state.order = { stamp = 0, force = 0, ends = 0, reason = '' }
  end
  count(previous, -1)
  sweep(function() end)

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

  member = new_member()
  local current = member.epoch == state.epoch
  count(member, 1)

  follow_refusals()
  if current and state.open == 0 then
    if should_open() and not forced then
      start_break(math.min(state.failed_probes, report.own_failed_probes))
    end
  elseif current and report.probes_passed == 1 then
    -- A closed state with failed probes is a recovery in doubt. They are the count to go on from if it proves false.
    turn(math.max(now, state.epoch + 1), 0, 0, report.in_outage * (state.failed_probes + 1))
  elseif current and report.probe_failed == 1 and state.lease and state.lease.holder == id then
    start_break(state.failed_probes + 1)
    state.last_prober, state.stands_back_until = id, state.break_ends + math.max(turn_length, report.open_for / 2)
  elseif current and now >= state.break_ends then
    manage_lease()
  end

  save(member, {}, time_to_live(forced) + math.max(0, state.break_ends - now))

  local lease, order = state.lease, state.order
  local permit = lease and lease.holder == id and math.min(lease.ends - now, LEASE) - MARGIN or 0
  return {
    now,
    { math.max(permit, 0), state.probed_at or 0, state.refused or 0 },
    { state.epoch, state.open, state.break_ends, state.failed_probes },
    { order.stamp, order.force, order.ends, order.reason },
  }
end)
