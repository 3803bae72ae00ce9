-- Wakes Redisson's waiters. `publish` is 'none', 'plain', or on a Cluster 'both' kinds.

-- The locks that somebody outside our queue was listening for when they were released.
local awaited

-- A refused publish must not fail a release that has happened.
local function announce(key)
  if publish == 'none' then return end
  local channel = string.find(key, '{', 1, true) and 'redisson_lock__channel:' .. key
    or 'redisson_lock__channel:{' .. key .. '}'
  local heard = redis.pcall('PUBLISH', channel, '0')
  if publish == 'both' then
    local sharded = redis.pcall('SPUBLISH', channel, '0')
    if heard == 0 then heard = sharded end
  end
  if heard ~= 0 and type(heard) == 'number' then
    awaited = awaited or {}
    awaited[key] = true
  end
end
