-- Picks the node for each request. `ds4ctl gateway` writes this file, and replaces any edits.

-- Waiting is cheap next to the prefill that a wrong node costs.
local SCORER_SECONDS = 2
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

core.register_action("ds4ctl_route", { "http-req" }, function(txn, scorer)
  requests = requests + 1
  local nodes, turn = candidates(txn), requests
  -- First, so that it stands if anything below fails.
  txn:set_var("txn.node", idlest(nodes, turn) or "")
  if #nodes == 0 or txn.f:method() ~= "POST" then return end
  local status, name = ask(txn, scorer, nodes)
  if status == "503" then
    txn:set_var("txn.node", "")
  elseif status == "200" and core.backends["nodes"].servers[name] then
    txn:set_var("txn.node", name)
  else
    -- The wait may have been long.
    txn:set_var("txn.node", idlest(candidates(txn), turn) or "")
  end
end, 1)
