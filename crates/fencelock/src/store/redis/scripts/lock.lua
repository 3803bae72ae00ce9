-- A lock's key: a hash with a TTL, laid out as docs/redis.md describes.

local function permits(mode)
  return tonumber(string.match(mode, '^p(%d+)'))
end

-- What is in the key: {free}, {data = type}, {foreign, ttl}, or our own {mode, count, ttl}.
local function survey(key)
  local ttl = redis.call('PTTL', key)
  if ttl == -2 then return {free = true} end
  local mark = redis.pcall('HGET', key, 'fencelock')
  if ttl == -1 or type(mark) == 'table' then
    local kind = redis.call('TYPE', key).ok
    if ttl == -1 then return {data = kind .. ' with no TTL'} end
    if kind ~= 'string' then return {data = kind} end
    mark = nil
  end
  -- A later format's holder is respected like any other stranger.
  local mode = mark and string.match(mark, '^1 (%S+)')
  if not (mode == 'x' or mode == 's' or mode and permits(mode)) then
    return {foreign = true, ttl = ttl}
  end
  return {mode = mode, ttl = ttl, count = mode == 'x' and 1 or redis.call('HLEN', key) - 2}
end

local function has_room(lock, mode)
  if lock.free then return true end
  if lock.mode ~= mode or mode == 'x' then return false end
  return mode == 's' or lock.count < permits(mode)
end

local function expiry(record)
  return tonumber(string.match(record, '^%d+ %d+ (%d+)'))
end

-- Drops lapsed claims, and the key with the last of them. Adds when the next one lapses.
local function sweep(key, lock, now)
  local fields = lock.count > 0 and redis.call('HGETALL', key) or {}
  local count, soonest, latest = 0, math.huge, 0
  for i = 1, #fields, 2 do
    local ends = expiry(fields[i + 1])
    if ends and ends <= now then
      redis.call('HDEL', key, fields[i])
    elseif ends then
      count, soonest, latest = count + 1, math.min(soonest, ends), math.max(latest, ends)
    end
  end
  if count == 0 then
    redis.call('DEL', key)
    return {free = true}
  end
  redis.call('PEXPIREAT', key, latest)
  return {mode = lock.mode, count = count, ttl = latest - now, soonest = soonest}
end

-- An exclusive claim lapses with its key. Others lapse one by one, and the key with the last.
local function set_expiry(key, mode, field, record, now, ttl)
  -- PEXPIRE comes first: a server that is out of memory refuses a script whose first write is HSET.
  redis.call('PEXPIRE', key, mode == 'x' and ttl or math.max(ttl, redis.call('PTTL', key)))
  if mode ~= 'x' then
    local head, who = string.match(record, '^(%d+ %d+) %d+(.*)')
    redis.call('HSET', key, field, string.format('%s %.0f%s', head, now + ttl, who))
  end
end
