-- Redlock's second round: records the token that the quorum agreed on.
--
-- KEYS  the token counter; each call's lock
-- ARGV  runs of like calls: 'seal', the run's length, its claim id, the first token and the last
-- Reply 0, 0, then (index, {'absent'}) for each claim that this node does not have

local reply, at, index = {0, 0}, 1, 0
while index < #KEYS - 1 do
  local length, id, first, last = unpack(ARGV, at + 1, at + 4)
  if tonumber(redis.call('GET', KEYS[1]) or 0) < tonumber(last) then redis.call('SET', KEYS[1], last) end
  for i = index + 1, index + length do
    local record = redis.pcall('HGET', KEYS[1 + i], id)
    if type(record) ~= 'string' then
      reply[#reply + 1] = i
      reply[#reply + 1] = {'absent'}
    else
      redis.call('HSET', KEYS[1 + i], id, first .. string.match(record, ' .*'))
    end
  end
  at, index = at + 5, index + length
end
return reply
