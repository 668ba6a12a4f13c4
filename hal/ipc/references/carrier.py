"""A link that carries references."""

from hal.ipc.references.ledger import Ledger
from hal.ipc.references.resolver import Resolver
from hal.ipc.wire.link import Link
from hal.ipc.wire.pool import PoolShare
from hal.plugin import HookSpecs


class ReferenceLink(Link):
    def __init__(
        self,
        hooks: HookSpecs,
        channel: object,
        peer: str,
        is_server: bool,
        allow_pickle: bool = True,
        share: PoolShare | None = None,
    ) -> None:
        objects: dict[int, object] | None = {} if is_server else None
        self.ledger = Ledger(objects)
        self.resolver = Resolver(self.ledger, objects)
        super().__init__(hooks, channel, peer, self.ledger, self.resolver.open, allow_pickle, share)

    def close(self) -> None:
        """The ledger is closed apart, once the peer is known to have let go."""
        super().close()
        self.resolver.close()
