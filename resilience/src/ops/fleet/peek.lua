-- All that an idle instance needs to know of a circuit: the time of its last change, and that of the last order.

local stored = redis.call('HGET', KEYS[1], 'state')
local state = stored and cjson.decode(stored)
return { state and { state.epoch, state.order.stamp } or { -1, -1 } }
