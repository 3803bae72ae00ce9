-- Checks a holder against the marks of some keys, then raises the marks or runs its commands.
--
-- KEYS: the marks, then as many data keys.
-- ARGV: 'enter' or 'write'; the number of lock names; each name and its holder's stamp; then, to
--       write, each command as its number of words and the words.
-- A stamp is the token in 20 digits, a space and the claim id. A Lua number would round the token.
--
-- Returns {0, '', replies}, or {the position of the name that is turned away, its mark, {}}.
local entering, names, marks = ARGV[1] == 'enter', tonumber(ARGV[2]), #KEYS / 2

local function each_mark(visit)
  for n = 1, names do
    for k = 1, marks do
      local refusal = visit(n, KEYS[k], ARGV[2 * n + 1], ARGV[2 * n + 2])
      if refusal then return refusal end
    end
  end
end

local refusal = each_mark(function(n, key, name, stamp)
  local mark = redis.call('HGET', key, name) or ''
  if mark ~= stamp and not (entering and mark:sub(1, 20) < stamp:sub(1, 20)) then
    return { n, mark:sub(1, 20), {} }
  end
end)
if refusal then return refusal end

if entering then
  each_mark(function(_, key, name, stamp) redis.call('HSET', key, name, stamp) end)
end

local replies, at = {}, 2 * names + 3
while at <= #ARGV do
  local last = at + tonumber(ARGV[at])
  replies[#replies + 1] = redis.call(unpack(ARGV, at + 1, last))
  at = last + 1
end
return { 0, '', replies }
