-- Synchronizes one gateway with the others. Valkey runs the script atomically. Its argument and
-- result are `_ScriptRequest` and `_ScriptResult` of valkey_store.py, as JSON.
--
-- A gateway's lease is one expiring hash of all its counts. A gateway sends absolute counts, never
-- increments, so the next message corrects a lost or late one.

local PREFIX = "anvil:1:" -- The 1 is the version of this key layout.
local RECOVERY_KEY = PREFIX .. "settling"
local QUEUE_ENTRY_TTL_MS = 300 -- A gateway that stops requesting a slot loses its queue position.
local MINUTE_MS = 60000
local SERIAL_FIELD = "\tserial" -- No tier can have this name.

local request = cjson.decode(ARGV[1])
-- Valkey has only a wall clock, so a stored time is in the future after that clock steps back.
local time = redis.call("TIME")
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function get_lease_key(gateway_id)
  return PREFIX .. "lease:" .. gateway_id
end

local function get_queue_key(name)
  return PREFIX .. "line:" .. name
end

-- Return the ids of the other gateways that have a lease, and unregister those that have none.
local function list_live_peers()
  local peer_ids = {}
  for _, gateway_id in ipairs(redis.call("SMEMBERS", PREFIX .. "gateways")) do
    if redis.call("EXISTS", get_lease_key(gateway_id)) == 0 then
      redis.call("SREM", PREFIX .. "gateways", gateway_id)
    elseif gateway_id ~= request.gateway_id then
      table.insert(peer_ids, gateway_id)
    end
  end
  return peer_ids
end

local function sum_held_counts(gateway_ids)
  local counts = {}
  for _, gateway_id in ipairs(gateway_ids) do
    local fields = redis.call("HGETALL", get_lease_key(gateway_id))
    for i = 1, #fields, 2 do counts[fields[i]] = (counts[fields[i]] or 0) + fields[i + 1] end
  end
  counts[SERIAL_FIELD] = nil
  return counts
end

-- Return the number of gateways queued for `name` ahead of this one, and this one's enqueue time.
-- Without this queue, a gateway with a large backlog would reacquire every slot that it released.
local function get_queue_position(name)
  local key, enqueue_times = get_queue_key(name), {}
  local fields = redis.call("HGETALL", key)
  for i = 1, #fields, 2 do
    local enqueued_at, renewed_at = string.match(fields[i + 1], "(%d+) (%d+)")
    if math.abs(now - renewed_at) < QUEUE_ENTRY_TTL_MS then
      enqueue_times[fields[i]] = tonumber(enqueued_at)
    else
      redis.call("HDEL", key, fields[i])
    end
  end
  local ahead_count, enqueued_at = 0, enqueue_times[request.gateway_id] or now + 1
  for _, peer_enqueued_at in pairs(enqueue_times) do
    if peer_enqueued_at < enqueued_at then ahead_count = ahead_count + 1 end
  end
  return ahead_count, math.min(enqueued_at, now)
end

-- Return whether the request would exceed `limit`. If so and `is_fair`, queue this gateway.
local function is_full(name, limit, peer_ids)
  local count = request.held_counts[name]
  for _, gateway_id in ipairs(peer_ids) do
    count = count + (redis.call("HGET", get_lease_key(gateway_id), name) or 0)
  end
  if not request.is_fair then return count > limit end
  local ahead_count, enqueued_at = get_queue_position(name)
  if count + ahead_count <= limit then return false end
  local key = get_queue_key(name)
  redis.call("HSET", key, request.gateway_id, string.format("%d %d", enqueued_at, now))
  redis.call("PEXPIRE", key, QUEUE_ENTRY_TTL_MS)
  return true
end

-- After a backward step, move the stored arrival times so that the newest one is `now`.
local function rebase_arrivals(key)
  local offset_ms = (redis.call("LINDEX", key, -1) or now) - now
  if offset_ms <= 0 then return end
  local arrivals = redis.call("LRANGE", key, 0, -1)
  redis.call("DEL", key)
  for _, arrival in ipairs(arrivals) do
    redis.call("RPUSH", key, string.format("%d", arrival - offset_ms))
  end
  redis.call("PEXPIRE", key, MINUTE_MS)
end

-- Record one arrival and return 0, or return the milliseconds until the rate limit allows one.
local function try_record_arrival(client_name, requests_per_minute)
  local key = PREFIX .. "rate:" .. client_name
  rebase_arrivals(key)
  local oldest = redis.call("LINDEX", key, -requests_per_minute)
  if oldest and oldest + MINUTE_MS > now then return oldest + MINUTE_MS - now end
  redis.call("RPUSH", key, string.format("%d", now))
  redis.call("LTRIM", key, -requests_per_minute, -1)
  redis.call("PEXPIRE", key, MINUTE_MS)
  return 0
end

-- Return the result that rejects the request, or nil if it is within every limit.
local function check_limits(peer_ids)
  for name, limit in pairs(request.limits) do
    if is_full(name, limit, peer_ids) then return { is_full = true } end
  end
  for client_name, requests_per_minute in pairs(request.rate_limits) do
    local wait_ms = try_record_arrival(client_name, requests_per_minute)
    if wait_ms > 0 then return { wait_ms = wait_ms } end
  end
  for name in pairs(request.limits) do
    redis.call("HDEL", get_queue_key(name), request.gateway_id)
  end
end

-- `until` and `stamp` are the stored names of a `TableEntry`'s expiry and update times.
local function is_unexpired(entry)
  return not entry["until"] or entry["until"] * 1000 > now
end

-- Store each entry of `update` that is newer than the stored one. Return the complete table if its
-- revision differs from `update.revision`, and otherwise nil.
local function merge_table(name, update)
  local key, revision_key = PREFIX .. "table:" .. name, PREFIX .. "revision:" .. name
  for field, text in pairs(update.entries) do
    local entry, stored_text = cjson.decode(text), redis.call("HGET", key, field)
    if is_unexpired(entry) and (not stored_text or cjson.decode(stored_text).stamp < entry.stamp)
    then
      redis.call("HSET", key, field, text)
      redis.call("SET", revision_key, request.gateway_id .. request.serial)
    end
  end
  local revision = redis.call("GET", revision_key) or "empty"
  if revision == update.revision then return nil end
  local entries, fields = {}, redis.call("HGETALL", key)
  for i = 1, #fields, 2 do
    if is_unexpired(cjson.decode(fields[i + 1])) then
      entries[fields[i]] = fields[i + 1]
    else
      redis.call("HDEL", key, fields[i])
    end
  end
  return { revision = revision, entries = entries }
end

local lease_key, peer_ids = get_lease_key(request.gateway_id), list_live_peers()
local stored_serial = tonumber(redis.call("HGET", lease_key, SERIAL_FIELD) or 0)
if stored_serial > request.serial then return "{}" end -- A late message of a closed connection.

-- Valkey has lost a message that it acknowledged, or has no lease at all. It may have lost the
-- counts of other gateways too, so nothing is granted until they have had time to resend them.
if stored_serial < request.acknowledged_serial or (stored_serial == 0 and #peer_ids == 0) then
  redis.call("SET", RECOVERY_KEY, 1, "PX", request.recovery_ms)
end

local is_recovering = redis.call("EXISTS", RECOVERY_KEY) == 1
local rejection = not is_recovering and check_limits(peer_ids)
local result = rejection or { is_recovering = is_recovering }
if request.is_full_sync then redis.call("DEL", lease_key) end
if not rejection then
  for name, count in pairs(request.held_counts) do redis.call("HSET", lease_key, name, count) end
end
redis.call("HSET", lease_key, SERIAL_FIELD, request.serial)
redis.call("PEXPIRE", lease_key, request.lease_ms)
redis.call("SADD", PREFIX .. "gateways", request.gateway_id)

if request.is_full_sync then result.remote_counts = sum_held_counts(peer_ids) end
result.tables = {}
for name, update in pairs(request.tables) do result.tables[name] = merge_table(name, update) end
local text = cjson.encode(result)
-- txredisapi parses a status line immediately, but needs a reactor iteration for each bulk string.
return #text < 1000 and redis.status_reply(text) or text
