-- Renews claims, and creates none. It names no other key, so it works while a slot migrates.
--
-- KEYS  each call's lock
-- ARGV  runs of like calls: 'renew', the run's length, its claim id, mode and ttl
-- Reply 0, 0, then (index, {'absent'} or {'revoked'}) for each claim that was not renewed

--[[ lock.lua ]]

local reply, at, index, now = {0, 0}, 1, 0, nil
while index < #KEYS do
  local length, id, mode, ttl = unpack(ARGV, at + 1, at + 4)
  if mode ~= 'x' and not now then
    local time = redis.call('TIME')
    now = time[1] * 1000 + math.floor(time[2] / 1000)
  end
  for i = 1, length do
    local key = KEYS[index + i]
    -- The key may have become somebody's string, which must not cost the others their renewal.
    local record = redis.pcall('HGET', key, id)
    if type(record) == 'string' and (mode == 'x' or expiry(record) > now) then
      set_expiry(key, mode, id, record, now, ttl)
    else
      reply[#reply + 1] = index + i
      reply[#reply + 1] = {redis.pcall('HEXISTS', key, 'revoked:' .. id) == 1 and 'revoked' or 'absent'}
    end
  end
  at, index = at + 5, index + length
end
return reply
