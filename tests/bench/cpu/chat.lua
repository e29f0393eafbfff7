-- Bodies that all differ. Arguments: a seed, and a body with @ in each place for a number.
local parts = {}

function init(args)
  math.randomseed(tonumber(args[1]))
  local file = assert(io.open(args[2]))
  for part in (file:read("*a") .. "@"):gmatch("([^@]*)@") do
    parts[#parts + 1] = part
  end
  file:close()
  wrk.headers["Content-Type"] = "application/json"
end

function request()
  local number = string.format("%08x%08x", math.random(2 ^ 30), math.random(2 ^ 30))
  return wrk.format("POST", nil, nil, table.concat(parts, number))
end

function done(summary, latency)
  local e = summary.errors
  print(string.format(
    '{"requests": %d, "bytes": %d, "secs": %f, "errors": %d, "p99_ms": %f}',
    summary.requests, summary.bytes, summary.duration / 1e6,
    e.connect + e.read + e.write + e.status + e.timeout, latency:percentile(99) / 1e3))
end
