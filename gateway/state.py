"""What all of a gateway's sockets share."""

from collections import Counter

from gateway.auth.credentials import Credentials, digest
from gateway.auth.throttle import Guesses
from gateway.history.memory import Histories
from gateway.ports.previews import Previews
from gateway.rpc.call import Caller
from gateway.sessions.live import LiveSession
from gateway.telemetry.audit import AuditLog
from gateway.telemetry.metrics import Metrics
from gateway.transport.dead_peers import DeadPeerMonitor
from gateway.transport.resumable import ResumableLine
from sandbox.boxes.usage.meter import UsageMeter
from sandbox.config import ConfigFile
from sandbox.owner import Owner
from sandbox.server.core.runtime import Runtime


class GatewayState:
    """The configuration, the backends, the credentials and the open sessions."""

    def __init__(self, file: ConfigFile, main_token: str) -> None:
        self.config = file.config.server
        self.runtime = Runtime(file)
        self.credentials = Credentials(file, main_token)
        self.guesses = Guesses(file)
        self.dead_peers = DeadPeerMonitor(self.config.dead_peer_timeout)
        self.previews = Previews(self.config)
        self.audit = AuditLog(file) if self.config.audit_log else None
        self.histories = Histories(file)
        self.usage = UsageMeter()
        #: In order of opening. A session stays here until its cleanup has finished.
        self.sessions: dict[LiveSession, None] = {}
        #: Sessions by token name, counted from admission, which is before they are in `sessions`.
        self.places: Counter[str] = Counter()
        self.metrics = Metrics(self.sessions, self.runtime, self.histories.recorder)
        #: While this is set, neither sessions nor calls are accepted.
        self.draining = False
        #: Owners and guests that may resume, by the digest of their key.
        self.resumable: dict[bytes, Caller] = {}

    def add(self, live: LiveSession) -> None:
        self.sessions[live] = None
        self.metrics.sessions_opened.inc()

    def remove(self, live: LiveSession) -> None:
        del self.sessions[live]
        self.histories.remove(live)
        self.previews.forget(live)

    def find_session(self, id: str) -> LiveSession | None:
        return next((s for s in self.sessions if s.session.id == id and not s.ending), None)

    def find_holder(self, owner: Owner, workspace: str) -> LiveSession | None:
        """The session that holds one of an owner's workspaces. It may be ending."""
        for live in self.sessions:
            held = live.storage.workspace
            if held and held.name == workspace and live.session.owner == owner:
                return live
        return None

    def find_resumable(self, key: str) -> ResumableLine | None:
        caller = self.resumable.get(digest(key))
        return caller.resumable if caller and not caller.live.ending else None
