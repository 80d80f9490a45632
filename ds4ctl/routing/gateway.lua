-- Picks the node for each request. `ds4ctl gateway` writes this file, and replaces any edits.

-- Waiting is cheap next to the prefill that a wrong node costs.
local SCORER_SECONDS = 2
local CONNECT_SECONDS = 2
local RETRY_SECONDS = 1
local requests = 0

-- A node's own word counts only if it gave one: its server may be fine while its daemon is down.
local function refuses(name)
  local health = core.backends["health-" .. name]
  return health ~= nil and health.servers[name]:get_stats().check_code == 503
end

-- The nodes that may get traffic, each with its open requests.
local function candidates(txn)
  local found = {}
  for name in pairs(core.backends["nodes"].servers) do
    local up = txn.f:srv_is_up("nodes/" .. name)
    if (up == true or up == 1) and not refuses(name) then
      found[#found + 1] = { name = name, load = txn.f:srv_conn("nodes/" .. name) }
    end
  end
  return found
end

local function idlest(nodes, turn)
  local best
  for step = 1, #nodes do
    local node = nodes[(turn + step) % #nodes + 1]
    if not best or node.load < best.load then best = node end
  end
  return best and best.name
end

-- The scorer's status and answer, or nothing if it is down or slow.
local function ask(txn, scorer, nodes)
  local body = txn.f:req_body() or ""
  local words = { txn.f:path(), math.max(txn.f:req_hdr_val("content-length") or 0, #body) }
  for _, node in ipairs(nodes) do words[#words + 1] = node.name .. "=" .. node.load end
  local line = table.concat(words, " ") .. "\n"
  local head = "POST /route HTTP/1.0\r\nContent-Length: " .. (#line + #body) .. "\r\n\r\n"
  local socket, status, name = core.tcp(), nil, nil
  socket:settimeout(SCORER_SECONDS)
  if socket:connect(scorer) and socket:send(head .. line .. body) then
    status, name = (socket:receive("*a") or ""):match("^HTTP/1%.%d (%d+) .-\r\n\r\n(%S*)")
  end
  socket:close()
  return status, name
end

-- HAProxy's checks take seconds to notice a closed port, and a last node leaves none to try instead.
local function takes_connections(name)
  local socket = core.tcp()
  socket:settimeout(CONNECT_SECONDS)
  local connected = socket:connect(core.backends["nodes"].servers[name]:get_addr())
  socket:close()
  return connected
end

-- The node for the request, or nothing if none can take it.
local function choose(txn, scorer, turn)
  local nodes = candidates(txn)
  if #nodes == 0 or (#nodes == 1 and not takes_connections(nodes[1].name)) then return end
  if txn.f:method() ~= "POST" then return idlest(nodes, turn) end
  -- First, so that it stands if asking fails.
  txn:set_var("txn.node", idlest(nodes, turn))
  local status, name = ask(txn, scorer, nodes)
  if status == "503" then return end
  if status == "200" and core.backends["nodes"].servers[name] then return name end
  -- The scorer may have taken long.
  return idlest(candidates(txn), turn)
end

core.register_action("ds4ctl_route", { "http-req" }, function(txn, scorer)
  requests = requests + 1
  local turn, deadline = requests, core.now().sec + (txn:get_var("txn.hold_seconds") or 0)
  while true do
    -- If the client leaves meanwhile, HAProxy ends the hook and refuses the request.
    txn:set_var("txn.node", "")
    local name = choose(txn, scorer, turn)
    txn:set_var("txn.node", name or "")
    if name or core.now().sec >= deadline then return end
    core.sleep(RETRY_SECONDS)
  end
end, 1)
