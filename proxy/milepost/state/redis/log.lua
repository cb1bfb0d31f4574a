-- The shared log. docs/architecture.md describes the keys; `redis_log.py` is the only caller.

local meta, log, replicas, snapshot, scopes, bell = unpack(KEYS)
local TYPES = { "hash", "stream", "hash", "string", "hash", "stream" }
local MOST_ENTRIES = 4096 -- a replica that is further behind starts again from the snapshot
local operation, version, keep, epoch = ARGV[1], tonumber(ARGV[2]), ARGV[3], ARGV[4]

local function field(name)
  return tonumber(redis.call("HGET", meta, name) or "")
end

local function id(position)
  return string.format("%d-0", position)
end

local function refresh()
  for _, key in ipairs(KEYS) do
    redis.call("EXPIRE", key, keep)
  end
end

local function now()
  local time = redis.call("TIME")
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

local function renew(replica, session, lease)
  redis.call("HSET", replicas, replica, string.format("%s %d", session, now() + lease))
end

local function append(kind, value)
  local position = redis.call("HINCRBY", meta, "head", 1)
  redis.call("XADD", log, id(position), kind, value)
  redis.call("HINCRBY", meta, "bytes", #value)
  return position
end

local function reap()
  local held, time = redis.call("HGETALL", replicas), now()
  for at = 1, #held, 2 do
    if (tonumber(string.match(held[at + 1], " (%d+)$") or "") or 0) < time then
      redis.call("HDEL", replicas, held[at])
      append("gone", held[at])
    end
  end
end

-- Flat pairs of kind and value, or nil if any entry is missing.
local function after(position)
  local entries, flat = redis.call("XRANGE", log, id(position + 1), "+"), {}
  for _, entry in ipairs(entries) do
    flat[#flat + 1] = entry[2][1]
    flat[#flat + 1] = entry[2][2]
  end
  return #entries == field("head") - position and flat or nil
end

local function sound()
  for at, key in ipairs(KEYS) do
    local found = redis.call("TYPE", key).ok
    if found ~= "none" and found ~= TYPES[at] then
      return false
    end
  end
  return field("version") and field("head") and field("base") and field("bytes")
    and redis.call("HEXISTS", meta, "epoch") == 1 and redis.call("EXISTS", snapshot) == 1
end

local is_hash = redis.call("TYPE", meta).ok == "hash"
if is_hash and (field("version") or 0) > version then
  return { "newer" }
end
local current = is_hash and redis.call("HGET", meta, "epoch") or ""

if operation == "join" then
  if not sound() then
    return { "empty", current }
  end
  -- What an earlier release wrote is migrated as it is read. That release must not read what is written from now on.
  redis.call("HSET", meta, "version", version)
  renew(ARGV[5], ARGV[6], ARGV[7])
  refresh()
  return { "ok", current, field("head") }
end

if current ~= epoch then
  return { "lost" }
end

if operation == "seed" then
  redis.call("DEL", unpack(KEYS))
  redis.call("HSET", meta, "version", version, "epoch", ARGV[5], "head", 0, "base", 0, "bytes", 0)
  redis.call("SET", snapshot, ARGV[6])
  refresh()
  return { "ok" }
end

if not sound() then
  return { "lost" }
end

if operation == "load" then
  local entries = after(field("base"))
  return entries and { "ok", field("head"), redis.call("GET", snapshot), entries } or { "damaged" }
end

if operation == "compact" then
  local base, position = field("base"), tonumber(ARGV[5])
  if position > base and position <= field("head") then
    -- Only as far as the last snapshot, so that a replica which lags a little finds no gap.
    redis.call("XTRIM", log, "MINID", id(base + 1))
    redis.call("SET", snapshot, ARGV[6], "KEEPTTL")
    redis.call("HSET", meta, "base", position, "bytes", 0)
    local touched = redis.call("HGETALL", scopes)
    for at = 1, #touched, 2 do
      if (tonumber(touched[at + 1]) or 0) <= base then
        redis.call("HDEL", scopes, touched[at])
      end
    end
  end
  return { "ok" }
end

-- An exchange. A session fences off a call that timed out and arrives after its replica has joined again.
local replica, session, lease, position = ARGV[5], ARGV[6], tonumber(ARGV[7]), tonumber(ARGV[8])
if string.match(redis.call("HGET", replicas, replica) or "", "^%S*") ~= session then
  return { "expired" }
end
renew(replica, session, math.max(lease, 1000))
local before = field("head")
reap()
local entries = field("head") - position <= MOST_ENTRIES and after(position)
if not entries then
  return { "behind" }
end

-- Each letter is three arguments: its scopes, the position that it was decided at (or nothing), and its bytes.
local refused, refusing = {}, {}
for at = 9, #ARGV, 3 do
  local seen = tonumber(ARGV[at + 1])
  for scope in string.gmatch(seen and ARGV[at] or "", "[^\n]+") do
    if not refusing[at] and (tonumber(redis.call("HGET", scopes, scope) or "") or 0) > seen then
      refusing[at] = true
      refused[#refused + 1] = (at - 9) / 3
    end
  end
end
for at = 9, #ARGV, 3 do
  if not refusing[at] then
    local written = append("letter", ARGV[at + 2])
    for scope in string.gmatch(ARGV[at], "[^\n]+") do
      redis.call("HSET", scopes, scope, written)
    end
  end
end
if lease == 0 then
  redis.call("HDEL", replicas, replica)
  append("gone", replica)
end
local head = field("head")
if head > before then
  redis.call("XADD", bell, "MAXLEN", 1, id(head), "by", replica)
end
refresh()
return { "ok", head, entries, refused, field("bytes"), redis.call("STRLEN", snapshot), redis.call("HLEN", replicas) }
