-- Applies a batch of leaves, releases and acquires. The rules are those of store/ledger.rs.
--
-- KEYS  the token counter; each call's lock; each call's queue; with Redisson's fenced tokens,
--       each call's Redisson counter
-- ARGV  publish, client, wake-channel prefix, key prefix's length, calls, tokens wanted, then runs
--       of like calls. A run is its kind, its length, its claim id, and its settings:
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
local now_us, now, now_text, stamp

local function read_clock()
  local time = call('TIME')
  now_us = time[1] * 1000000 + time[2]
  now = (now_us - now_us % 1000) / 1000
  now_text = string.format('%s%03d', time[1], now % 1000)
end

-- A string, as Redis 6.2 garbles an error that is a table.
local function refuse_counter(key)
  error('BADCOUNTER "' .. key .. '"')
end

-- One block of tokens serves the whole batch, as its names are distinct. Blocks shrink to one
-- token when the counter runs ahead of the clock, which is its floor after a loss of data.
local function draw()
  local last = tonumber(call('GET', KEYS[1]) or 0)
  local tokens = tonumber(ARGV[6])
  if not last or last + tokens >= 2 ^ 53 then
    refuse_counter(KEYS[1])
  end
  if last > now_us + 500000 then tokens = 1 end
  if last < now_us then last = now_us end
  reply[1], reply[2] = last + 1, tokens
  local first = string.format('%.0f', last + 1)
  call('SET', KEYS[1], tokens == 1 and first or last + tokens)
  stamp = first .. ' ' .. now_text .. ' '
end

local function write_exclusive(key, id, ttl, mark, record)
  call('HSET', key, 'mode', 'write', 'fencelock', mark, id, record .. '0')
  call('PEXPIRE', key, ttl)
end

--[[ announce.lua ]]

-- The common case first, in as few commands as can be: exclusive claims that nobody contends for.
local at, index, plain = 7, 0, #KEYS == 2 * calls + 1
-- The ids of those that were not simply there. The general rules look at them again.
local freed, count, doubtful = {}, 0, nil
while ARGV[at] == 'free' do
  local id, last = ARGV[at + 2], index + ARGV[at + 1]
  for i = index + 1, last do
    local key = KEYS[1 + i]
    if pcall('HEXISTS', key, id) == 1 then
      count = count + 1
      freed[count] = key
      announce(key)
    else
      doubtful = doubtful or {}
      doubtful[i] = id
    end
  end
  at, index = at + 3, last
end
if count > 0 then call('DEL', unpack(freed)) end

local simple = index == calls or ARGV[at] == 'acquire' and index + ARGV[at + 1] == calls
  and ARGV[at + 3] == 'x' and ARGV[at + 7] == ''
if plain and simple and not doubtful and not awaited and call('EXISTS', unpack(KEYS, 2 + index)) == 0 then
  if index == calls then return reply end
  read_clock()
  draw()
  local first = KEYS[2 + index]
  for i = 2 + index, 1 + calls do
    -- The claims are all alike, and a copy, which takes the TTL along, costs a third of a write.
    if KEYS[i] == first or pcall('COPY', first, KEYS[i]) ~= 1 then
      write_exclusive(KEYS[i], ARGV[at + 2], ARGV[at + 4], ARGV[at + 5], stamp)
    end
  end
  return reply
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
    if not last or last + reply[2] >= 2 ^ 53 then refuse_counter(shared_counter) end
    local token = math.max(reply[1], last + 1)
    call('SET', shared_counter, token + reply[2] - 1)
    record = string.format('%.0f %s ', token, now_text)
    detail(i, 'token', token)
  end
  if mode == 'x' then return write_exclusive(key, id, ttl, mark, record) end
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
  if doubtful and doubtful[i] then release(i, doubtful[i], 0, true) else call_head(i, {free = true}) end
end
while index < calls do
  local kind, last, id = ARGV[at], index + ARGV[at + 1], ARGV[at + 2]
  for i = index + 1, last do
    if kind == 'acquire' then
      acquire(i, id, unpack(ARGV, at + 3, at + 7))
    elseif kind == 'release' then
      release(i, id, tonumber(ARGV[at + 3]), ARGV[at + 4] == '1')
    elseif kind == 'free' then
      release(i, id, 0, true)
    elseif leave(i) then
      -- The next in line may have to start listening for a foreign holder's release.
      call_head(i, survey(KEYS[1 + i]), nil, true)
    end
  end
  at, index = at + (kind == 'acquire' and 8 or kind == 'release' and 5 or 3), last
end
return reply
