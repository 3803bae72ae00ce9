-- Deletes KEYS[1] if its value is still ARGV[1].
return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1]) or 0
