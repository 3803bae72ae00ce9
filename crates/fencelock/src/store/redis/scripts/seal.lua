-- Redlock's second round: records the token that the quorum agreed on.
--
-- KEYS  the token counter; each call's lock
-- ARGV  'seal', the number of calls, the first token, the last, and a claim id for each call
-- Reply 0, 0, then (index, {'absent'}) for each claim that this node does not have

local reply = {0, 0}
if tonumber(redis.call('GET', KEYS[1]) or 0) < tonumber(ARGV[4]) then
  redis.call('SET', KEYS[1], ARGV[4])
end
for i = 1, #KEYS - 1 do
  local key, id = KEYS[1 + i], ARGV[4 + i]
  local record = redis.pcall('HGET', key, id)
  if type(record) == 'string' then
    redis.call('HSET', key, id, ARGV[3] .. string.match(record, ' .*'))
  else
    reply[#reply + 1] = i
    reply[#reply + 1] = {'absent'}
  end
end
return reply
