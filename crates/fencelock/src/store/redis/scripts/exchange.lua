-- Applies a batch of leaves, releases and acquires. The rules are those of store/ledger.rs.
--
-- KEYS  the token counter; each call's lock; each call's queue; with Redisson's fenced tokens,
--       each call's Redisson counter
-- ARGV  publish, client, wake-channel prefix, key prefix's length, calls, tokens wanted, then runs
--       of like calls. A run is its kind, its length, its settings, and a claim id for each call:
--         leave
--         free                       release an exclusive claim
--         release  linger, announce  any other release
--         acquire  mode, ttl, mark, place, replaces
-- Reply the first token, the number of tokens, then (index, detail) for each call that did not
--       simply succeed: {'absent'}, {'token', n}, {'busy', retry, rank, missed, foreign},
--       {'kind', mode} or {'data', type}.

local call, pcall, KEYS, ARGV = redis.call, redis.pcall, KEYS, ARGV
local publish, calls = ARGV[1], tonumber(ARGV[5])
local reply = {0, 0}
local now_us, now, stamp

local function read_clock()
  local time = call('TIME')
  now_us = time[1] * 1000000 + time[2]
  now = (now_us - now_us % 1000) / 1000
end

-- One block of tokens serves the whole batch, as its names are distinct. Blocks shrink to one
-- token when the counter runs ahead of the clock, which is its floor after a loss of data.
local function draw()
  local last = tonumber(call('GET', KEYS[1]) or 0)
  local tokens = tonumber(ARGV[6])
  if not last or last + tokens >= 2 ^ 53 then
    error({err = 'BADCOUNTER ' .. KEYS[1]})
  end
  if last > now_us + 500000 then tokens = 1 end
  if last < now_us then last = now_us end
  call('SET', KEYS[1], last + tokens)
  reply[1], reply[2] = last + 1, tokens
  stamp = string.format('%.0f %.0f ', last + 1, now)
end

--[[ announce.lua ]]

-- The common case first, in as few commands as can be: exclusive claims that nobody contends for.
local at, index, plain = 7, 0, #KEYS == 2 * calls + 1
if ARGV[at] == 'free' then
  local freed, count = {}, 0
  index = tonumber(ARGV[at + 1])
  for i = 1, index do
    if pcall('HDEL', KEYS[1 + i], ARGV[at + 1 + i]) == 1 then
      count = count + 1
      freed[count] = KEYS[1 + i]
      announce(KEYS[1 + i])
    else
      -- It may have been revoked, so the general rules look at it again.
      plain = false
      freed[-i] = true
    end
  end
  if count > 0 then call('DEL', unpack(freed, 1, count)) end
  at = at + 2 + index
  reply.freed = freed
end
if plain and not awaited then
  local rest = calls - index
  local simple = rest == 0 or ARGV[at] == 'acquire' and tonumber(ARGV[at + 1]) == rest
    and ARGV[at + 2] == 'x' and ARGV[at + 6] == ''
  if simple and call('EXISTS', unpack(KEYS, 2 + index)) == 0 then
    if rest > 0 then
      read_clock()
      draw()
      local ttl, mark, record = ARGV[at + 3], ARGV[at + 4], stamp .. '0'
      for i = 1, rest do
        local key = KEYS[1 + index + i]
        call('HSET', key, 'mode', 'write', 'fencelock', mark, ARGV[at + 6 + i], record)
        call('PEXPIRE', key, ttl)
      end
    end
    return reply
  end
end

--[[ lock.lua ]]
--[[ queue.lua ]]

read_clock()

local function detail(i, ...)
  reply[#reply + 1] = i
  reply[#reply + 1] = {...}
end

local function release(i, id, linger, loud)
  local key = KEYS[1 + i]
  local lock = survey(key)
  local field, record = id, lock.mode and call('HGET', key, id)
  if lock.mode and not record then
    field = 'revoked:' .. id
    record = call('HGET', key, field)
  end
  if not record then
    detail(i, 'absent')
  elseif linger > 0 then
    set_expiry(key, lock.mode, field, record, now, linger)
  else
    call('HDEL', key, field)
    lock.count = lock.count - 1
    -- A sweep reads every claim, so a large crowd gets one only now and then.
    if lock.count <= 32 or now_us % lock.count == 0 then lock = sweep(key, lock, now) end
    if loud and lock.free then announce(key) end
  end
  call_head(i, lock)
end

local function grant(i, lock, id, mode, ttl, mark)
  local key = KEYS[1 + i]
  if not stamp then draw() end
  local record = stamp
  local shared_counter = KEYS[1 + 2 * calls + i]
  if shared_counter and shared_counter ~= KEYS[1] then
    local last = tonumber(call('GET', shared_counter) or 0)
    if not last or last + reply[2] >= 2 ^ 53 then error({err = 'BADCOUNTER ' .. shared_counter}) end
    local token = math.max(reply[1], last + 1)
    call('SET', shared_counter, token + reply[2] - 1)
    record = string.format('%.0f %.0f ', token, now)
    detail(i, 'token', token)
  end
  if mode == 'x' then
    call('HSET', key, 'mode', 'write', 'fencelock', mark, id, record .. '0')
    call('PEXPIRE', key, ttl)
    return
  end
  local kind, who = string.match(mark, '^(%S+ %S+)(.*)')
  record = string.format('%s%.0f%s', record, now + ttl, who)
  call('HSET', key, 'mode', 'write', 'fencelock', kind, id, record)
  if lock.free or lock.ttl < tonumber(ttl) then call('PEXPIRE', key, ttl) end
  call_head(i, {mode = mode, count = (lock.count or 0) + 1})
end

local function acquire(i, id, mode, ttl, mark, place, replaces)
  local key = KEYS[1 + i]
  local lock = survey(key)
  if lock.data then return detail(i, 'data', lock.data) end
  if lock.mode and lock.mode ~= 'x' and not has_room(lock, mode) then lock = sweep(key, lock, now) end
  if lock.mode and lock.mode ~= mode and (permits(lock.mode) or permits(mode)) then
    return detail(i, 'kind', lock.mode)
  end

  -- A claim that is sent again is written again, so that the WAIT after it proves something.
  local own = lock.mode and call('HDEL', key, id, replaces) > 0
  if own then
    lock.count = lock.count - 1
    if lock.count == 0 then lock = sweep(key, lock, now) end
  end
  local me = find_place(i, place)
  local room = has_room(lock, mode)
  local ahead = room and not own and place_ahead(i, me)
  -- Taking it back in the same breath would starve those who cannot join our queue.
  local yields = place ~= '' and awaited and awaited[key]
  if own or room and not ahead and not yields and replaces == '' then
    if me and me.queued then leave(i) end
    return grant(i, lock, id, mode, ttl, mark)
  end

  local retry = lock.soonest and lock.soonest - now or lock.ttl or 5
  if ahead then retry = call_head(i, lock, ahead) - now end
  if me then take_place(i, me, mode, not room) end
  detail(i, 'busy', retry + 1, me and me.rank or 0, me and me.missed or 0, lock.foreign and 1 or 0)
end

for i = 1, index do
  if reply.freed[-i] then release(i, ARGV[8 + i], 0, true) else call_head(i, {free = true}) end
end
while index < calls do
  local kind, length = ARGV[at], tonumber(ARGV[at + 1])
  local ids = at + (kind == 'acquire' and 6 or kind == 'release' and 3 or 1)
  for i = 1, length do
    local id = ARGV[ids + i]
    if kind == 'acquire' then
      acquire(index + i, id, unpack(ARGV, at + 2, ids))
    elseif kind == 'release' then
      release(index + i, id, tonumber(ARGV[at + 2]), ARGV[at + 3] == '1')
    elseif kind == 'free' then
      release(index + i, id, 0, true)
    elseif leave(index + i) then
      -- The next in line may have to start listening for a foreign holder's release.
      call_head(index + i, survey(KEYS[1 + index + i]), nil, true)
    end
  end
  at, index = ids + length + 1, index + length
end
return reply
