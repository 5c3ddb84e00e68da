import threading

import pytest

from infra.errors import Fault, UserError
from infra.storage import lease


def assert_one_successor(folder, contenders):
    """Of a holder on another host that has fallen silent."""
    stalled = lease.Lease(folder / ".lease-1", "old")
    stalled.file.write_bytes(b'{"token": "old", "machine": "elsewhere"}')
    stalled.check()
    outcomes, all_tried = [], threading.Barrier(contenders)

    def contend():
        try:
            with lease.hold(folder):
                outcomes.append("won")
                all_tried.wait()
        except UserError:
            outcomes.append("refused")
            all_tried.wait()

    threads = [threading.Thread(target=contend, daemon=True) for _ in range(contenders)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert sorted(outcomes) == ["refused"] * (contenders - 1) + ["won"]
    with pytest.raises(Fault, match="taken over"):
        stalled.check()
