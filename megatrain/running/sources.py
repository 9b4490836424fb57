"""A run's data at its start: that every host has the same, and what a change since the checkpoint means."""

import logging
import socket
from collections.abc import Iterable
from typing import Any

from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.loading import differences, flatten
from megatrain.config.schema import Config
from megatrain.data.catalog import Catalog, Cataloguer
from megatrain.data.fingerprint import CONTENTS, EVALUATED, fingerprint, is_source_key, sampled_parts
from megatrain.data.loaders import eval_sets
from megatrain.data.older import catalog_of_order_1, parts_not_listed_then
from megatrain.data.revision import Past, Revision, revise
from megatrain.data.sources.source import name_unread_files, open_sources, require_records
from megatrain.data.stream.layout import ORDER_VERSION
from megatrain.distributed.launcher import is_first_on_host
from megatrain.distributed.mesh import Mesh
from megatrain.errors import UserError, in_lines, listed
from megatrain.training.run_state import DataStart

logger = logging.getLogger(__name__)

_ORDER, _SEQ_LEN = "data order version", "data.seq_len"


class Survey:
    """The sources as one rank finds them. Making it finds what is wrong with them before a model loads."""

    def __init__(self, config: Config) -> None:
        self._config = config
        sets = {f"data.eval.{name}".rstrip("."): data for name, data in eval_sets(config.data).items()}
        sets["data.train"] = config.data
        self._sources = {key: open_sources(data, packed=True) for key, data in sets.items()}
        require_records(source for sources in self._sources.values() for source in sources)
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
            f"{file.label} of {source.name} in {key}": f"{file.size} bytes, hash {file.digest or file.sample}"
            for key, sources in self._sources.items()
            for source in sources
            for file in sampled_parts(source)
        }

    def start(self, checkpoint: Checkpoint | None, identity: dict[str, Any]) -> DataStart:
        """`identity` is all that decides the rows. Refuses a change that the configuration doesn't allow."""
        name_unread_files(source for sources in self._sources.values() for source in sources)
        saved = checkpoint.state if checkpoint else {}
        if checkpoint is None or "fingerprint" not in saved.get("data", {}):
            return self._afresh()
        before, mode = saved["data"]["fingerprint"], self._config.new_data
        stored = checkpoint.entries("data/").get("catalog")
        seq_lens = before.get(_SEQ_LEN), self._config.data.seq_len
        now = self._cataloguer(
            stored["order"] if stored else 1, (stored or {}).get("first_seq_len") or seq_lens[0]
        )
        if now.order > ORDER_VERSION:
            raise UserError(f"{checkpoint.path} has data order {now.order}; upgrade megatrain")
        before = {key: before[key] for key in before if key != _ORDER}
        if now.order < 3:  # Its checkpoint may be from before these keys.
            before = {key: identity[key] for key in (CONTENTS, EVALUATED) if key in identity} | before
        changed = differences(before, identity)
        catalog = Catalog.from_json(stored) if stored else catalog_of_order_1(before, now)
        if catalog and not changed:
            fresh = now.refreshed(catalog)
            _describe(fresh, now, catalog)
            return DataStart(fresh, is_afresh=False)
        tasks_own = flatten(identity).keys() - flatten(self.fingerprint).keys()
        obstacles = [
            line
            for key, line in changed.items()
            if key in tasks_own or not (is_source_key(key) or key == _SEQ_LEN)
        ]
        if not (obstacles or saved["progress"]["step"]):
            return self._afresh()
        new_length = seq_lens if _SEQ_LEN in changed else None
        revision = (
            None if obstacles or catalog is None else self._revise(catalog, checkpoint, now, new_length)
        )
        lines = revision.others + revision.harmless if revision else obstacles or list(changed.values())
        if revision and (mode == "continue" or not revision.others):
            _announce(revision, changed.values())
            _describe(revision.catalog, now, catalog)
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

    def _revise(
        self, catalog: Catalog, checkpoint: Checkpoint, now: Cataloguer, seq_lens: tuple[int, int] | None
    ) -> Revision | None:
        position, progress = checkpoint.data_position(), checkpoint.state["progress"]
        if not position or "lane 0" not in position:  # A loader of the task's own.
            return None
        starts = checkpoint.state["data"].get("weight_starts", {})
        past = Past(position, progress["step"], progress["consumed"], self._config.seed, starts)
        return revise(catalog, past, now, seq_lens)

    def _afresh(self) -> DataStart:
        now = self._cataloguer(ORDER_VERSION)
        catalog = now.catalog()
        _describe(catalog, now)
        return DataStart(catalog)

    def _cataloguer(self, order: int, first_seq_len: int | None = None) -> Cataloguer:
        data, sources = self._config.data, self._sources["data.train"]
        if first_seq_len not in (None, data.seq_len):
            data = data.model_copy(update={"seq_len": first_seq_len})
            sources = open_sources(data, packed=True)
        return Cataloguer(data, sources, order)


def _describe(catalog: Catalog, now: Cataloguer, earlier: Catalog | None = None) -> None:
    """Names the files that the run passes over or can't vouch for."""
    evaluated = [source.parts[part].name for source in now.sources for part in sorted(source.evaluated)]
    if evaluated and catalog.order >= 3:
        logger.info("Not trained on (in data.eval): %s", listed(evaluated, 100))
    if catalog.order < 3:
        read = {(each.source, entry.part) for each in catalog.file_sets for entry in each.entries}
        unread = [
            source.parts[part].name
            for index, source in enumerate(now.sources)
            for part in sorted(parts_not_listed_then(source, catalog.order))
            if (index, part) not in read
        ]
        for what, names in (("trains on files of data.eval", evaluated), ("passes over", unread)):
            if names:
                logger.warning(
                    "This run keeps the data order of the earlier version that began it, which %s: %s. "
                    "A new run doesn't.",
                    *(what, listed(names)),
                )
    rewritten = [
        new.file.label
        for sets in zip(earlier.file_sets if earlier else (), catalog.file_sets, strict=False)
        for old, new in zip(sets[0].entries, sets[1].entries, strict=True)
        if old.file.version and new.file.version and old.file.size == new.file.size
        if old.file.version != new.file.version
    ]
    if rewritten:
        logger.warning(
            "These files were written or copied since the checkpoint. They are remote or too large to hash, "
            "and their sizes and samples are the same, so the run takes it that no data has changed: %s",
            listed(rewritten),
        )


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
