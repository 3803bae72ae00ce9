local key, owner = KEYS[1], ARGV[1]
if redis.call('GET', key) == owner then
  return redis.call('DEL', key)
end
return 0
