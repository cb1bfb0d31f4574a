-- The shared log. Each call runs one operation, as one atomic step. `log.py` is the only caller,
-- `__init__.py` defines the terms, and docs/architecture.md describes the keys.
--
-- Every call has four arguments: the operation, the caller's format version, the seconds for which
-- to keep the keys, and the epoch that the caller knows. The operation's own arguments follow.
-- Every reply is a list that begins with a verdict:
--
--   ok       the operation's results follow
--   empty    there is no sound log to join
--   newer    a later release keeps its state here
--   damaged  entries are missing from the log
--   lost     the log is no longer the one that the caller joined
--   expired  the caller's session has ended
--   behind   the caller cannot catch up from the log alone

local meta, log, replicas, snapshot, scopes, bell = unpack(KEYS)
local KEY_TYPES = { "hash", "stream", "hash", "string", "hash", "stream" }
local MAX_ENTRIES_BEHIND = 4096 -- a replica that is further behind starts again from the snapshot
local MIN_PERIOD_MS = 1000
local FIRST_PENDING_ARGUMENT = 9 -- of an exchange

local operation = ARGV[1]
local version = tonumber(ARGV[2])
local keep_seconds = ARGV[3]
local known_epoch = ARGV[4]

-- Return a number from a hash, or nil if the field is missing or is not a number.
local function number_in(key, field)
  return tonumber(redis.call("HGET", key, field) or "")
end

local function stream_id(position)
  return string.format("%d-0", position)
end

local function now_ms()
  local seconds, microseconds = unpack(redis.call("TIME"))
  return seconds * 1000 + math.floor(microseconds / 1000)
end

local function postpone_expiry()
  for _, key in ipairs(KEYS) do
    redis.call("EXPIRE", key, keep_seconds)
  end
end

-- Tell whether the keys hold a whole log, and nothing of another type.
local function is_sound()
  for index, key in ipairs(KEYS) do
    local found = redis.call("TYPE", key).ok
    if found ~= "none" and found ~= KEY_TYPES[index] then
      return false
    end
  end
  for _, field in ipairs({ "version", "head", "base", "bytes" }) do
    if not number_in(meta, field) then
      return false
    end
  end
  return redis.call("HEXISTS", meta, "epoch") == 1 and redis.call("EXISTS", snapshot) == 1
end

-- Append an entry, and return its position. Its kind is "letter" for a change, with the encoded
-- change as its value, or "gone" for the end of a replica, with the replica's number.
local function append(kind, value)
  local position = redis.call("HINCRBY", meta, "head", 1)
  redis.call("XADD", log, stream_id(position), kind, value)
  redis.call("HINCRBY", meta, "bytes", #value)
  return position
end

-- Return the entries after a position as flat pairs of kind and value, or nil if any is missing.
local function entries_after(position)
  local entries = redis.call("XRANGE", log, stream_id(position + 1), "+")
  if #entries ~= number_in(meta, "head") - position then
    return nil
  end
  local flat = {}
  for _, entry in ipairs(entries) do
    local kind, value = unpack(entry[2])
    flat[#flat + 1] = kind
    flat[#flat + 1] = value
  end
  return flat
end

-- Each replica is stored as its session, a space, and the time at which its period ends.
local function renew_period(replica, session, period_ms)
  redis.call("HSET", replicas, replica, string.format("%s %d", session, now_ms() + period_ms))
end

local function session_of(replica)
  return string.match(redis.call("HGET", replicas, replica) or "", "^%S*")
end

local function remove_replica(replica)
  redis.call("HDEL", replicas, replica)
  append("gone", replica)
end

local function remove_expired_replicas()
  local flat = redis.call("HGETALL", replicas)
  local now = now_ms()
  for index = 1, #flat, 2 do
    local period_ends = tonumber(string.match(flat[index + 1], " (%d+)$") or "") or 0
    if period_ends < now then
      remove_replica(flat[index])
    end
  end
end

-- Iterate over an entry's scopes, which come one to a line.
local function scopes_in(lines)
  return string.gmatch(lines, "[^\n]+")
end

local function has_changed_since(scope_lines, position)
  for scope in scopes_in(scope_lines) do
    local changed_at = number_in(scopes, scope) or 0
    if changed_at > position then
      return true
    end
  end
  return false
end

-- Append an exchange's pending entries, and return the indexes, from 0, of those that are refused.
-- Each is three arguments: its scopes, the position that it was decided at (or nothing), and its
-- bytes. All are judged before any is written, so that none is refused for another of its call.
local function append_pending()
  local accepted = {}
  local refused = {}
  for index = FIRST_PENDING_ARGUMENT, #ARGV, 3 do
    local scope_lines = ARGV[index]
    local decided_at = tonumber(ARGV[index + 1])
    if decided_at and has_changed_since(scope_lines, decided_at) then
      refused[#refused + 1] = (index - FIRST_PENDING_ARGUMENT) / 3
    else
      accepted[#accepted + 1] = { scope_lines = scope_lines, data = ARGV[index + 2] }
    end
  end
  for _, entry in ipairs(accepted) do
    local position = append("letter", entry.data)
    for scope in scopes_in(entry.scope_lines) do
      redis.call("HSET", scopes, scope, position)
    end
  end
  return refused
end

-- The operations

-- Start a replica's session.
local function join(epoch, replica, session, period_ms)
  if not is_sound() then
    return { "empty", epoch }
  end
  -- What an earlier release wrote is migrated as it is read. That release must not read what is
  -- written from now on.
  redis.call("HSET", meta, "version", version)
  renew_period(replica, session, period_ms)
  postpone_expiry()
  return { "ok", epoch, number_in(meta, "head") }
end

-- Replace everything with an empty log after this snapshot.
local function seed(new_epoch, data)
  redis.call("DEL", unpack(KEYS))
  redis.call("HSET", meta, "version", version, "epoch", new_epoch, "head", 0, "base", 0, "bytes", 0)
  redis.call("SET", snapshot, data)
  postpone_expiry()
  return { "ok" }
end

-- Return the head, the snapshot, and the entries after the snapshot's position, the "base".
local function load_all()
  local entries = entries_after(number_in(meta, "base"))
  if not entries then
    return { "damaged" }
  end
  return { "ok", number_in(meta, "head"), redis.call("GET", snapshot), entries }
end

-- Replace the snapshot with one of a later position.
local function compact(position, data)
  local old_base = number_in(meta, "base")
  if position <= old_base or position > number_in(meta, "head") then
    return { "ok" }
  end
  -- Trim only as far as the last snapshot, so that a replica which lags a little finds no gap.
  redis.call("XTRIM", log, "MINID", stream_id(old_base + 1))
  redis.call("SET", snapshot, data, "KEEPTTL")
  redis.call("HSET", meta, "base", position, "bytes", 0)
  local flat = redis.call("HGETALL", scopes)
  for index = 1, #flat, 2 do
    local changed_at = tonumber(flat[index + 1]) or 0
    if changed_at <= old_base then
      redis.call("HDEL", scopes, flat[index])
    end
  end
  return { "ok" }
end

-- Renew a replica's period, return the entries after its position, and append its own.
-- A period of 0 says that the replica is leaving.
local function exchange(replica, session, period_ms, position)
  -- The session fences off a call that timed out, and arrives after its replica has joined again.
  if session_of(replica) ~= session then
    return { "expired" }
  end
  renew_period(replica, session, math.max(period_ms, MIN_PERIOD_MS))
  local old_head = number_in(meta, "head")
  remove_expired_replicas()
  if number_in(meta, "head") - position > MAX_ENTRIES_BEHIND then
    return { "behind" }
  end
  local entries = entries_after(position)
  if not entries then
    return { "behind" }
  end

  local refused = append_pending()
  if period_ms == 0 then
    remove_replica(replica)
  end
  local head = number_in(meta, "head")
  if head > old_head then
    redis.call("XADD", bell, "MAXLEN", 1, stream_id(head), "by", replica)
  end
  postpone_expiry()

  local log_bytes = number_in(meta, "bytes")
  local snapshot_bytes = redis.call("STRLEN", snapshot)
  return { "ok", head, entries, refused, log_bytes, snapshot_bytes, redis.call("HLEN", replicas) }
end

-- The call. Each operation comes after the checks that it needs.

local epoch = ""
if redis.call("TYPE", meta).ok == "hash" then
  if (number_in(meta, "version") or 0) > version then
    return { "newer" }
  end
  epoch = redis.call("HGET", meta, "epoch") or ""
end
if operation == "join" then
  return join(epoch, ARGV[5], ARGV[6], ARGV[7])
end

if epoch ~= known_epoch then
  return { "lost" }
end
if operation == "seed" then
  return seed(ARGV[5], ARGV[6])
end

if not is_sound() then
  return { "lost" }
end
if operation == "load" then
  return load_all()
end
if operation == "compact" then
  return compact(tonumber(ARGV[5]), ARGV[6])
end
return exchange(ARGV[5], ARGV[6], tonumber(ARGV[7]), tonumber(ARGV[8]))
