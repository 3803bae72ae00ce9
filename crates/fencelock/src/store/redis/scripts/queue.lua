-- A lock's queue, for exchange.lua: one sorted set with two members for each waiting client.
-- CLIENT has its rank as the score. ~CLIENT has minus (expiry * 64 + window * 4 + mode), where the
-- window is 50 ms * 2^window, or CALLED once the client has been told that there is room.

local CALLED, MODES = 15, {x = 0, s = 1}
local client = ARGV[2]

local function set_state(queue, member, ends, window, mode)
  call('ZADD', queue, -(ends * 64 + window * 4 + mode), '~' .. member)
end

local function leave(i)
  return call('ZREM', KEYS[1 + calls + i], client, '~' .. client) > 0
end

-- The first place that has not lapsed. `offset` skips that many.
local function head_of(queue, offset)
  while true do
    local first = call('ZRANGEBYSCORE', queue, '0', '+inf', 'WITHSCORES', 'LIMIT', offset or '0', '1')
    local member = first[1]
    if not member then return nil end
    local state = -(call('ZSCORE', queue, '~' .. member) or 0)
    local ends = (state - state % 64) / 64
    if ends > now then
      local mode = state % 4
      return {member = member, rank = tonumber(first[2]), ends = ends, window = (state % 64 - mode) / 4, mode = mode}
    end
    call('ZREM', queue, member, '~' .. member)
  end
end

local function wake(i, member)
  return pcall('PUBLISH', ARGV[3] .. member, string.sub(KEYS[1 + i], ARGV[4] + 1))
end

-- If there is room for the head, wakes it and starts its window. Returns when its place ends.
local function call_head(i, lock, head, wake_anyway)
  local queue = KEYS[1 + calls + i]
  head = head or head_of(queue)
  if not head then return nil end
  local mode = head.mode == 0 and 'x' or head.mode == 1 and 's' or lock.mode ~= 's' and lock.mode
  if head.window ~= CALLED and has_room(lock, mode) then
    head.ends = math.min(head.ends, now + 50 * 2 ^ head.window)
    set_state(queue, head.member, head.ends, CALLED, head.mode)
    -- Nobody listening does not prove it dead, but the second should be ready to pass it over.
    local second = wake(i, head.member) == 0 and head_of(queue, '1')
    if second then wake(i, second.member) end
  elseif wake_anyway and lock.foreign then
    wake(i, head.member)
  end
  return head.ends
end

-- This client's place, from the call's "rank window life", or nil if it does not queue.
local function find_place(i, place)
  local ticket, window, life = string.match(place, '^(%d+) (%d+) (%d+)')
  if not ticket then return nil end
  local queued = call('ZSCORE', KEYS[1 + calls + i], client)
  local missed = not queued and ticket ~= '0' and 1 or 0
  return {
    rank = tonumber(queued or ticket ~= '0' and ticket or now_us),
    queued = queued,
    missed = missed,
    window = math.min(window + missed, CALLED - 1),
    life = tonumber(life),
  }
end

local function place_ahead(i, me)
  local head = head_of(KEYS[1 + calls + i])
  return head and head.member ~= client and (not me or head.rank <= me.rank) and head
end

local function take_place(i, me, mode, tidy)
  local queue = KEYS[1 + calls + i]
  local state = -((now + me.life) * 64 + me.window * 4 + (MODES[mode] or 2))
  call('ZADD', queue, me.rank, client, state, '~' .. client)
  call('PEXPIRE', queue, math.max(me.life, 3000))
  -- Behind a long hold, places of dead clients would otherwise wait to reach the head.
  for _, lapsed in ipairs(tidy and call('ZRANGEBYSCORE', queue, -(now * 64 + 63), '(0', 'LIMIT', '0', '8') or {}) do
    call('ZREM', queue, lapsed, string.sub(lapsed, 2))
  end
end
