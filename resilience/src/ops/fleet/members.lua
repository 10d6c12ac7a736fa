-- What both scripts start with: the reports, the clock, the state and its members. Times are in milliseconds.
--
-- Everything about one name, or one of its keys, is in one hash. The state holds sums over the members, which each
-- report corrects by its own part. Now and then the sums are made afresh without the members that have fallen silent,
-- so a report costs the same on average however many members there are.

local time = redis.call('TIME')
local clock = time[1] * 1000 + math.floor(time[2] / 1000)

-- These are of the report in hand.
local key, id, text, report, state, previous, is_new, now, elapsed, removed

local function load()
  local stored = redis.call('HMGET', key, 'state', 'i:' .. id)
  state, previous = stored[1] and cjson.decode(stored[1]), stored[2] and cjson.decode(stored[2])
  -- A request that timed out can still arrive, after a newer one.
  if previous and previous.serial >= report.serial then
    error(redis.error_reply('STALE a newer report has come first'))
  end
  is_new, removed = not state, {}
  state = state or { at = clock, skew = 0, swept = clock, sums = {} }
  -- If the server's clock has gone back, time goes on from where it was.
  state.skew = math.max(state.skew, state.at - clock)
  now = clock + state.skew
  elapsed, state.at = now - state.at, now
end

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
  if now - state.swept < report.silence / 3 then
    return
  end
  state.swept, state.sums = now, {}
  local fields = redis.call('HGETALL', key)
  for i = 1, #fields, 2 do
    if fields[i]:sub(1, 2) == 'i:' and fields[i] ~= 'i:' .. id then
      local member = cjson.decode(fields[i + 1])
      local gone = now - member.at > report.silence
      if gone then
        removed[#removed + 1] = fields[i]
      else
        count(member, 1)
      end
      visit(member, gone)
    end
  end
end

-- Nothing is written before this. A server that is out of memory refuses `HSET` only as a script's first write, so after
-- an `HDEL` some reports would succeed and others not. Without a `member`, this one leaves.
local function save(member, more_fields, time_to_live)
  local fields = { 'state', cjson.encode(state), unpack(more_fields) }
  if member then
    member.at, member.serial = now, report.serial
    fields[#fields + 1] = 'i:' .. id
    fields[#fields + 1] = cjson.encode(member)
  else
    removed[#removed + 1] = 'i:' .. id
  end
  redis.call('HSET', key, unpack(fields))
  if #removed > 0 then
    redis.call('HDEL', key, unpack(removed))
  end
  redis.call('PEXPIRE', key, string.format('%d', math.max(1, math.min(time_to_live, 2 ^ 42))))
end

-- Answers each report with what `exchange` returns, or with the code of its error, which spoils no other report.
-- The first argument names a report's numbers. For each hash there follow the member, a text and those numbers.
local function serve(exchange)
  local names, answers, at = {}, {}, 1
  for name in ARGV[1]:gmatch('%S+') do
    names[#names + 1] = name
  end
  local function answer()
    load()
    return exchange()
  end
  for index = 1, #KEYS do
    key, id, text, report = KEYS[index], ARGV[at + 1], ARGV[at + 2], {}
    for place = 1, #names do
      report[names[place]] = tonumber(ARGV[at + 2 + place])
    end
    at = at + 2 + #names
    local served, result = pcall(answer)
    if not served then
      local problem = type(result) == 'table' and result.err or tostring(result)
      result = redis.status_reply(problem:match('^%-?(%u+) ') or problem:match(': %-(%u+) ') or 'UNREADABLE')
    end
    answers[index] = result
  end
  return answers
end

