"""The real gateway with a quick heartbeat and small bounds."""

import sys

from orchestrator.gateway import app, server, switchboard

app.HEARTBEAT_SECONDS, app.LARGEST_BODY, app.ALL_BODIES, switchboard.MOST_HELD = 0.1, 2**20, 2**21, 8
server.main(int(sys.argv[1]))
