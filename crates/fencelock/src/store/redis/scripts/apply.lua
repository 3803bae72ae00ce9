-- Applies a batch of releases, leaves and acquires. The rules are those of store/ledger.
--
-- KEYS   the token counter; the epoch record; each call's lock; each call's queue; and, if tokens
--        are shared with Redisson, each call's Redisson counter
-- ARGV   the seven values that are named below, and then runs of calls that differ only in their
--        keys. A run is its verb, its number of calls, its claim id, and the verb's settings:
--          free                        releases an exclusive claim at once
--          release  linger, announce   any other release
--          leave
--          acquire  mode, ttl, header, place, replaces
--          resume   the same           an acquire that replaces a ticket's claim
--          join     the same           an acquire that leaves the claim to replace in place
--        `place` is empty if the caller does not wait, 'waits' if it waits outside the queue, and
--        otherwise as `find_place` reads it. `replaces` is the claim to swap out, or empty.
-- Reply  the first token and the number of tokens, and then a position and a detail for each call
--        that did not simply succeed:
--          {'absent'}
--          {'granted', token, others_wait}   if the first token is not the batch's, or others wait
--          {'busy', retry, rank, missed, foreign}, and then an exclusive holder's header and ttl
--          {'held_back', ...}          the same, if only a grace keeps it from being granted
--          {'wrong_kind', mode}, {'not_a_lock', type} or {'bad_counter', key}

-- Redis creates a script's functions anew on each run, which costs more than the few commands of an
-- uncontended call. So each function is defined only when the script has come to need it.

local call, pcall, KEYS, ARGV = redis.call, redis.pcall, KEYS, ARGV

-- `epoch` is what the record must have, or empty. `grace_left` is in milliseconds. `lists` is 1 if
-- the server can evict, so that each lock is listed in the record.
-- `channel` is the one on which this client is woken.
local epoch, grace_left, lists, publish, channel, calls, tokens_wanted = unpack(ARGV, 1, 7)
calls, lists = calls + 0, lists == '1'
local FIRST_RUN, FREE_WIDTH, FIRST_SETTING = 8, 3, 3

-- Call `i` has the keys KEYS[locks + i], KEYS[queues + i] and KEYS[redisson_counters + i].
local counter_key, record_key = KEYS[1], KEYS[2]
local locks, queues, redisson_counters = 2, 2 + calls, 2 + 2 * calls

--[[ include check_epoch.lua ]]

-- The fast path, for exclusive claims that nobody contends for. It uses as few commands as it can,
-- and makes no table for a call. `run` is where the next run starts, and `done` counts the calls
-- before it.
local run, done = FIRST_RUN, 0
local verb, length, id = unpack(ARGV, run, run + 2)

-- The set of keys whose release, in this batch, was heard by a waiter outside our queue.
local has_outside_waiter
-- The claim ids, by position, of the calls that the general path must try again: the claim may be
-- there as revoked.
local not_found

--[[ include announce.lua ]]

if verb == 'free' then
  local freed, freed_count = {}, 0
  while verb == 'free' do
    for i = done + 1, done + length do
      local key = KEYS[locks + i]
      if pcall('HEXISTS', key, id) ~= 1 then
        not_found = not_found or {}
        not_found[i] = id
      else
        freed_count = freed_count + 1
        freed[freed_count] = key
        if announce_release(publish, key) then
          has_outside_waiter = has_outside_waiter or {}
          has_outside_waiter[key] = true
        end
      end
    end
    run, done = run + FREE_WIDTH, done + length
    verb, length, id = unpack(ARGV, run, run + 2)
  end
  if freed_count > 0 then call('DEL', unpack(freed)) end
  if freed_count > 0 and lists then
    for i = 1, freed_count do freed[i] = 'held:' .. freed[i] end
    call('ZREM', record_key, unpack(freed))
  end
end

-- What is left must be nothing, or one run of exclusive acquires. None of those locks may exist,
-- and none of the batch's queues.
local mode, ttl, header, _, replaces = unpack(ARGV, run + FIRST_SETTING, run + FIRST_SETTING + 4)
local is_uncontended = not (KEYS[redisson_counters + 1] or not_found or has_outside_waiter)
  and (done == calls
    or verb == 'acquire' and done + length == calls and mode == 'x' and replaces == '' and grace_left == '0')
  and call('EXISTS', unpack(KEYS, locks + done + 1, queues + calls)) == 0
if is_uncontended and done == calls then return {0, 0} end

local seconds, micros = unpack(call('TIME'))
local now_us = seconds * 1000000 + micros
local now = (now_us - now_us % 1000) / 1000

-- Takes a block of tokens that all lie above `floor`, and returns the first and their number. It
-- returns nil if the counter is no number, or cannot rise that far and stay exact in Lua.
local function take_tokens(key, floor, tokens)
  local last = tonumber(redis.call('GET', key) or 0)
  if not (last and last + tokens < 2 ^ 53) then return nil end
  if key == counter_key and last > floor + 500000 then tokens = 1 end
  if last < floor then last = floor end
  local first = string.format('%.0f', last + 1)
  redis.call('SET', key, tokens == 1 and first or last + tokens)
  return first, tokens
end

-- The rest of a claim's record starts with the time of its grant.
local since = string.format(' %s%03d ', seconds, now % 1000)

local eviction_grace_end, list_lock, relist_lock, sweep_record
if lists then
  eviction_grace_end, list_lock, relist_lock, sweep_record = (function()
    --[[ include record.lua ]]
    return eviction_grace_end, list_lock, relist_lock, sweep_record
  end)()
  for i = done + 1, calls do
    is_uncontended = is_uncontended and eviction_grace_end(KEYS[locks + i], true, now) <= now
  end
end

-- One block of tokens serves the whole batch, because its names are distinct. If the counter is
-- lost, it starts again from the clock. So it is raised to the clock, and it gives single tokens
-- whenever it has run half a second ahead.
local first_token, token_count
if is_uncontended then first_token, token_count = take_tokens(counter_key, now_us, tokens_wanted + 0) end

if first_token then
  local first_key, record = KEYS[locks + done + 1], first_token .. since .. '0'
  for i = done + 1, calls do
    local key = KEYS[locks + i]
    -- The claims are all alike. A copy takes the TTL along, and costs a third of a write.
    local copied = key ~= first_key and pcall('COPY', first_key, key)
    -- `write_claim` in lock.lua explains how the first can be gone.
    if copied == 0 then error('the clock stepped back during a grant') end
    if copied ~= 1 then
      call('HSET', key, 'mode', 'write', 'fencelock', header, id, record)
      call('PEXPIRE', key, ttl)
    end
  end
  -- The locks are listed only once all are written. If the loop above failed after listing a key
  -- that has vanished, that key would count as evicted.
  if lists then
    for i = done + 1, calls do list_lock(KEYS[locks + i], ttl, now) end
    sweep_record(now, calls + 8)
  end
  return {first_token + 0, token_count}
end

-- The general path.

--[[ include lock.lua ]]
--[[ include queue.lua ]]

local wake_prefix, client = string.match(channel, '^(.*:)(%x+)$')

local reply = {0, 0}
local function add_detail(i, ...)
  reply[#reply + 1] = i
  reply[#reply + 1] = {...}
end

-- A name's release and its acquire share one queue, which remembers its head. Its `after_release` is
-- the lock as a release left it. The head is called for that only at the end, so that it is not woken
-- in vain if this client is ahead of it and takes the lock again.
local known_queues = {}
local function queue_of(i)
  local key = KEYS[queues + i]
  known_queues[key] = known_queues[key] or new_queue(key, KEYS[locks + i], wake_prefix)
  return known_queues[key]
end

local function call_after_release(queue)
  local lock = queue.after_release
  queue.after_release = nil
  -- Calling the head can sweep a lock that has holders, which changes when its key expires.
  if lock and call_head(queue, lock, now) and lists and lock.mode then relist_lock(queue.lock_key, now) end
end

-- Returns the field and the record of a claim, revoked or not, unless it has lapsed.
local function find_claim(key, lock, id)
  if not lock.mode then return nil end
  local field, record = id, call('HGET', key, id)
  if not record then
    field = 'revoked:' .. id
    record = call('HGET', key, field)
  end
  if record and not has_lapsed(lock.mode, record, now) then return field, record end
end

local function release(i, id, linger, should_announce)
  local key = KEYS[locks + i]
  local lock = read_lock(key)
  local field, record = find_claim(key, lock, id)
  if not field then
    add_detail(i, 'absent')
  elseif linger > 0 then
    set_expiry(key, lock.mode, field, record, now, linger)
  else
    call('HDEL', key, field)
    lock.count = lock.count - 1
    -- A lock with N claims is otherwise swept at about one release in N.
    if is_cheap_to_sweep(lock) or now_us % lock.count == 0 then lock = sweep(key, lock, now) end
    if should_announce and lock.free and announce_release(publish, key) then
      has_outside_waiter = has_outside_waiter or {}
      has_outside_waiter[key] = true
    end
  end
  queue_of(i).after_release = lock
end

local function leave_queue(i)
  local queue, lock = queue_of(i), read_lock(KEYS[locks + i])
  local had_place = leave(queue, client)
  local head = call_head(queue, lock, now)
  -- The new head may have to start listening for a foreign holder's release.
  if had_place and head and lock.foreign then wake(queue, head.client) end
end

-- Returns the first token of a grant, or nil after reporting a spoilt counter.
local function token_for(i)
  if not first_token then
    first_token, token_count = take_tokens(counter_key, now_us, tokens_wanted + 0)
    if not first_token then return add_detail(i, 'bad_counter', counter_key) end
    reply[1], reply[2] = first_token + 0, token_count
  end
  local shared_key = KEYS[redisson_counters + i]
  if not shared_key or shared_key == counter_key then return first_token end

  local token = take_tokens(shared_key, first_token - 1, token_count)
  if not token then return add_detail(i, 'bad_counter', shared_key) end
  return token
end

local function grant(i, queue, lock, id, mode, ttl, header)
  local token = token_for(i)
  if not token then return end
  write_claim(KEYS[locks + i], lock, id, mode, ttl, header, token .. since, now)
  queue.after_release = nil
  if mode ~= 'x' then call_head(queue, {mode = mode, count = (lock.count or 0) + 1}, now) end
  local head = head_of(queue, now)
  if head and head.client == client then head = first_place(queue, now, '1') end
  if head or token ~= first_token then add_detail(i, 'granted', token + 0, head and 1 or 0) end
end

local function add_busy(i, word, lock, retry, place)
  local rank, missed = place and place.rank or 0, place and place.missed or 0
  if lock.mode == 'x' then
    add_detail(i, word, retry, rank, missed, 0, lock.header, lock.ttl)
  else
    add_detail(i, word, retry, rank, missed, lock.foreign and 1 or 0)
  end
end

-- `grace` is how many milliseconds are left of the server's grace, or of the lock's own.
local function acquire(i, verb, grace, id, mode, ttl, header, remembered_place, replaces)
  local key, queue = KEYS[locks + i], queue_of(i)
  local lock = read_lock(key)
  if lock.data then return add_detail(i, 'not_a_lock', lock.data) end
  -- Claims that have lapsed must not be the reason for a refusal.
  if lock.mode and lock.mode ~= 'x' and (lock.mode ~= mode or not has_room(lock, mode)) then
    lock = sweep(key, lock, now)
  end
  if lock.mode and lock.mode ~= mode and (permits_of(lock.mode) or permits_of(mode)) then
    call_head(queue, lock, now)
    return add_detail(i, 'wrong_kind', lock.mode)
  end

  -- A claim that is sent again is deleted and written again. Without a write, the WAIT after this
  -- script would not prove that the replicas have it.
  local already_holds = lock.mode and call('HDEL', key, id, verb == 'join' and id or replaces) > 0
  if already_holds then
    lock.count = lock.count - 1
    if lock.count == 0 then lock = sweep(key, lock, now) end
  end
  already_holds = already_holds or verb == 'join' and find_claim(key, lock, replaces) == replaces
  local room = has_room(lock, mode)
  local place = find_place(queue, client, remembered_place, now, room and head_of(queue, now))
  if room and grace > 0 and not already_holds and replaces == '' then
    call_after_release(queue)
    if place then take_place(queue, place, mode, now, now_us) end
    return add_busy(i, 'held_back', lock, grace, place)
  end
  local ahead = room and not already_holds and place_ahead(queue, client, place and place.rank, now)
  -- A client that takes a lock straight back would starve the waiters that cannot join our queue.
  local yields = remembered_place ~= '' and has_outside_waiter and has_outside_waiter[key]
  if already_holds or room and not ahead and not yields and replaces == '' then
    if place and place.is_listed then leave(queue, client) end
    return grant(i, queue, lock, id, mode, ttl, header)
  end

  -- Once this client has a place, it could be the head that is woken.
  if yields then call_after_release(queue) end
  local retry = lock.next_expiry and lock.next_expiry - now or lock.ttl or 5
  if ahead then retry = call_head(queue, lock, now).expiry - now end
  if place then
    take_place(queue, place, mode, now, now_us)
    if not room then drop_lapsed_places(queue, now) end
  end
  -- A shared lock has no room for this writer, but it may have for a reader that is now the head.
  if not ahead and not yields and (room or lock.mode == 's') then call_head(queue, lock, now) end
  add_busy(i, 'busy', lock, retry + 1, place)
end

-- Whether a ticket's claim can be replaced now. If not, it gives the answer. A server that has
-- forgotten may have a ticket that was used, so its grace applies. An eviction brings none back.
local function may_resume(i, id, mode, _, _, _, ticket)
  local key = KEYS[locks + i]
  local lock = read_lock(key)
  if lock.mode and lock.mode ~= 'x' then lock = sweep(key, lock, now) end
  local stands = lock.mode == mode and lock.count <= (permits_of(mode) or lock.count)
    and call('HEXISTS', key, ticket) + call('HEXISTS', key, id) > 0
  if stands and grace_left == '0' then return true end
  call_head(queue_of(i), lock, now)
  add_busy(i, stands and 'held_back' or 'busy', lock, tonumber(grace_left))
end

local RUN_WIDTH = {free = FREE_WIDTH, release = 5, leave = 3, acquire = 8, resume = 8, join = 8}

local function apply(i, verb, id, run)
  local key, grace = KEYS[locks + i], tonumber(grace_left)
  if lists then
    grace = math.max(grace, eviction_grace_end(key, call('EXISTS', key) == 0, now) - now)
  end
  if verb == 'acquire' or verb == 'join' then
    acquire(i, verb, grace, id, unpack(ARGV, run + FIRST_SETTING, run + RUN_WIDTH[verb] - 1))
  elseif verb == 'resume' then
    local settings = {unpack(ARGV, run + FIRST_SETTING, run + RUN_WIDTH[verb] - 1)}
    if may_resume(i, id, unpack(settings)) then acquire(i, verb, 0, id, unpack(settings)) end
  elseif verb == 'release' then
    local linger, should_announce = unpack(ARGV, run + FIRST_SETTING, run + RUN_WIDTH[verb] - 1)
    release(i, id, tonumber(linger), should_announce == '1')
  elseif verb == 'free' then
    release(i, id, 0, true)
  else
    leave_queue(i)
  end
  if lists then relist_lock(key, now) end
end

-- The fast path has applied the first `done` calls, but has not looked at their queues.
for i = 1, done do
  if not_found and not_found[i] then
    apply(i, 'free', not_found[i])
  else
    queue_of(i).after_release = {free = true}
  end
end
while done < calls do
  verb, length, id = unpack(ARGV, run, run + 2)
  for i = done + 1, done + length do apply(i, verb, id, run) end
  run, done = run + RUN_WIDTH[verb], done + length
end
for _, queue in pairs(known_queues) do call_after_release(queue) end
if lists then sweep_record(now, calls + 8) end
return reply
