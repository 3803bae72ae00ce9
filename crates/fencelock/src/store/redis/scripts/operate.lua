-- Shows locks, and revokes them.
--
-- KEYS  each call's lock; each call's queue
-- ARGV  publish; 'inspect', 'revoke' or 'delete'; the number of calls; an empty id
-- Reply the time in ms, 0, then for each name in use (index, detail), as it was before the call:
--       {'seen', waiting, ttl, our hash's fields and values on one line each}; {'redisson',
--       waiting, ttl}, and the same for any other 'hash' or 'string' with a TTL; or {'data', type}

local publish, action, calls = ARGV[1], ARGV[2], #KEYS / 2

--[[ announce.lua ]]
--[[ lock.lua ]]

local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local reply = {now, 0}
local any_queue = redis.call('EXISTS', unpack(KEYS, calls + 1)) > 0

-- Redisson's fields are owners (UUID:thread) with hold counts, and in a read-write lock `mode`.
local function is_redissons(key)
  local sample = redis.call('HRANDFIELD', key, '16', 'WITHVALUES')
  local owners = 0
  for i = 1, #sample, 2 do
    local owner = string.find(sample[i], '^%x+%-%x+%-%x+%-%x+%-%x+:%-?%d+') and tonumber(sample[i + 1])
    if not owner and sample[i] ~= 'mode' then return false end
    owners = owners + (owner and 1 or 0)
  end
  return owners > 0
end

local function revoke(key, fields)
  for i = 1, #fields, 2 do
    if #fields[i] == 32 then
      redis.call('HDEL', key, fields[i])
      redis.call('HSET', key, 'revoked:' .. fields[i], fields[i + 1])
    end
  end
end

for i = 1, calls do
  local key = KEYS[i]
  local lock, seen = survey(key), nil
  local waiting = any_queue and redis.call('ZCOUNT', KEYS[calls + i], '-inf', -((now + 1) * 64)) or 0
  if lock.data then
    seen = {'data', lock.data}
  elseif lock.free then
    seen = waiting > 0 and {'seen', waiting, 0, ''}
  elseif lock.mode then
    local fields = redis.call('HGETALL', key)
    seen = {'seen', waiting, lock.ttl, table.concat(fields, '\n')}
    if action == 'revoke' then revoke(key, fields) end
  elseif redis.call('TYPE', key).ok == 'string' then
    seen = {'string', waiting, lock.ttl}
  else
    seen = {is_redissons(key) and 'redisson' or 'hash', waiting, lock.ttl}
  end
  if action == 'delete' and (lock.mode or seen and seen[1] == 'redisson') then
    redis.call('DEL', key)
    announce(key)
  end
  if seen then
    reply[#reply + 1] = i
    reply[#reply + 1] = seen
  end
end
return reply
