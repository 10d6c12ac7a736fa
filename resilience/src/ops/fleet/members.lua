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

