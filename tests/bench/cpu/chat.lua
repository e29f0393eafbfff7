-- Chats that differ from their first bytes on. Arguments: a seed, and a body with @ for a number.
local before, after, number

function init(args)
  math.randomseed(tonumber(args[1]))
  local file = assert(io.open(args[2]))
  before, after = file:read("*a"):match("^(.-)@(.*)$")
  file:close()
end

function request()
  number = string.format("%08x%08x", math.random(2 ^ 30), math.random(2 ^ 30))
  local headers = { ["Content-Type"] = "application/json" }
  return wrk.format("POST", "/v1/chat/completions", headers, before .. number .. after)
end

function done(summary, latency)
  local e = summary.errors
  print(string.format(
    '{"requests": %d, "bytes": %d, "secs": %f, "errors": %d, "p99_ms": %f}',
    summary.requests, summary.bytes, summary.duration / 1e6,
    e.connect + e.read + e.write + e.status + e.timeout, latency:percentile(99) / 1e3))
end
