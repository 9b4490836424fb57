"""A run's data at its start: that every host has the same, and what a change since the checkpoint means."""

import logging
import socket
from collections.abc import Iterable
from typing import Any

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import differences, flatten
from megatrain.config.schema import Config
from megatrain.data.catalog import Catalog, Cataloguer
from megatrain.data.fingerprint import fingerprint, sampled_parts
from megatrain.data.loaders import eval_sets
from megatrain.data.revision import Past, Revision, catalog_of_order_1, is_source_key, revise
from megatrain.data.sources.source import open_sources
from megatrain.data.stream.layout import ORDER_VERSION
from megatrain.distributed.launcher import is_first_on_host
from megatrain.distributed.mesh import Mesh
from megatrain.errors import UserError, in_lines
from megatrain.training.run_state import DataStart

logger = logging.getLogger(__name__)

_ORDER = "data order version"


class Survey:
    """The sources as one rank finds them. Making it finds what is wrong with them before a model loads."""

    def __init__(self, config: Config) -> None:
        self._config = config
        sets = {f"data.eval.{name}".rstrip("."): data for name, data in eval_sets(config.data).items()}
        sets["data.train"] = config.data
        self._sources = {key: open_sources(data, packed=True) for key, data in sets.items()}
        prints = {key: fingerprint(data, self._sources[key]) for key, data in sets.items()}
        self.fingerprint = prints["data.train"] | {"seed": config.seed}
        self._transforms = {
            f"{name} of {key}": value
            for key in sets
            for name, value in prints[key].items()
            if name.endswith("transform")
        }

    def contents(self) -> dict[str, Any]:
        """What another host's copy must match."""
        return self._transforms | {
            f"{file.label} of {source.name} in {key}": f"{file.size} bytes, sample {file.sample}"
            for key, sources in self._sources.items()
            for source in sources
            for file in sampled_parts(source)
        }

    def start(self, checkpoint: Checkpoint | None, identity: dict[str, Any]) -> DataStart:
        """`identity` is all that decides the rows. Refuses a change that the configuration doesn't allow."""
        saved = checkpoint.state if checkpoint else {}
        if checkpoint is None or "fingerprint" not in saved.get("data", {}):
            return self._afresh()
        before, mode = saved["data"]["fingerprint"], self._config.new_data
        stored = checkpoint.entries("data/").get("catalog")
        now = self._cataloguer(stored["order"] if stored else 1)
        if now.order > ORDER_VERSION:
            raise UserError(f"{checkpoint.path} has data order {now.order}; upgrade megatrain")
        changed = differences({key: before[key] for key in before if key != _ORDER}, identity)
        catalog = Catalog.from_json(stored) if stored else catalog_of_order_1(before, now)
        if catalog and not changed:
            return DataStart(catalog.serving(self._config.data), is_afresh=False)
        tasks_own = flatten(identity).keys() - flatten(self.fingerprint).keys()
        obstacles = [line for key, line in changed.items() if key in tasks_own or not is_source_key(key)]
        if not (obstacles or saved["progress"]["step"]):
            return self._afresh()
        revision = None if obstacles or catalog is None else self._revise(catalog, checkpoint, now)
        lines = revision.others + revision.harmless if revision else obstacles or list(changed.values())
        if revision and (mode == "continue" or not revision.others):
            _announce(revision, changed.values())
            return DataStart(revision.catalog, False, bool(revision.others), revision.skips)
        if mode is True:
            logger.warning("The data has changed, and is read from its start:%s", in_lines(lines))
            return self._afresh()
        going_on = " pass --new_data continue to keep the place in what is unchanged," if revision else ""
        raise UserError(
            f"can't resume from {checkpoint.path}, as the data or its order has changed:{in_lines(lines)}\n"
            + "The place in the data can't be kept across this change. " * (mode == "continue")
            + f"Restore it,{going_on} pass --new_data true to keep the weights and optimizer and read the "
            "new data from its start, or pass --resume never to start afresh."
        )

    def _revise(self, catalog: Catalog, checkpoint: Checkpoint, now: Cataloguer) -> Revision | None:
        position, progress = checkpoint.data_position(), checkpoint.state["progress"]
        if not position or "lane 0" not in position:  # A loader of the task's own.
            return None
        return revise(catalog, Past(position, progress["step"], progress["consumed"], self._config.seed), now)

    def _afresh(self) -> DataStart:
        now = self._cataloguer(ORDER_VERSION)
        catalog = now.catalog()
        now.warn_of_large_units(catalog)
        return DataStart(catalog)

    def _cataloguer(self, order: int) -> Cataloguer:
        return Cataloguer(self._config.data, self._sources["data.train"], order)


def _announce(revision: Revision, differing: Iterable[str]) -> None:
    if not revision.others:
        lines = in_lines(revision.harmless or differing)
        logger.info("The data has changed, but in nothing that the run has consumed:%s", lines)
        return
    lines = in_lines(revision.others + revision.harmless) + in_lines(revision.costs)
    logger.warning("The data has changed, and the run keeps its place in the rest:%s", lines)


def compare_hosts(config: Config, mesh: Mesh, survey: Survey | None) -> None:
    """Collective. `survey` is the first rank's. One rank speaks for each other host."""
    world, host = mesh.world, socket.gethostname()
    checks = is_first_on_host() and not world.is_first
    if not world.reduce_integers([checks], "max")[0]:
        return
    first_host, expected = world.on_rank_zero(lambda: (host, survey.contents() if survey else {}))
    with world.patiently():
        where = f"{host} (rank {world.rank})"
        try:
            found = Survey(config).contents() if checks else expected
        except UserError as error:
            raise UserError(f"on {where}: {error}") from None
        if lines := [
            f"{key}: {expected.get(key, 'absent')} there, {found.get(key, 'absent')} here"
            for key in expected | found
            if expected.get(key) != found.get(key)
        ]:
            raise UserError(
                f"the data on {where} differs from that on {first_host} (rank 0):{in_lines(lines)}\n"
                "Give every host the same files."
            )
