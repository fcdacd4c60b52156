"""The definition of `sample` and `verify`, in NumPy: float64 from the adjusted logits on.

It shares only the noise with the other back ends. It takes one request at a time, sorts, and is not meant for
serving.
"""

import collections
import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from tpu_spec.core import noise
from tpu_spec.core.call import Call, Options
from tpu_spec.core.results import Answer, Logprobs, SampleOutput, VerifyOutput
from tpu_spec.metadata import layout
from tpu_spec.metadata.draw_params import TOP_P_ROUNDING, Status
from tpu_spec.metadata.layout import Settings, Tables
from tpu_spec.metadata.sampling_metadata import packed_of, tables_of
from tpu_spec.sampler.backends.interface import BASE_PARAMETERS, Backend

Key = tuple[np.ndarray, np.ndarray]


class UnpackedRequest(NamedTuple):
    """One row of the metadata."""

    settings: Any  # a `Settings` of Python numbers
    stop_token_ids: list[int]
    tables: Any  # a `Tables` of one row each


class Distribution(NamedTuple):
    """What one position is drawn from. If it has failed, only `status` counts."""

    status: Status
    raw: np.ndarray  # f64[V]
    adjusted: np.ndarray  # f64[V]
    kept: np.ndarray  # ids, best first
    scores: np.ndarray  # of the kept tokens: (logit - best) / temperature


def forced_token(request: UnpackedRequest, drafts: list[int]) -> int | None:
    """Returns the trace's next token, or that of the end tag once a thinking block has used up its budget."""
    settings = request.settings
    if settings.has_trace and settings.max_tokens_left > len(drafts):
        return request.tables.trace[settings.max_tokens_left - 1 - len(drafts)]
    if not settings.has_thinking_tags or settings.thinking_token_budget < 0:
        return None
    start, end, forced_end = ((x[x > 0] - 1).tolist() for x in np.split(request.tables.thinking_tags, 3))
    # The longest part of a tag that ends the sequence is all of the sequence that can still matter.
    words = settings.start_matches, settings.end_matches, settings.forced_end_matches
    parts = (
        tag[: (word % 2**32).bit_length()] for tag, word in zip((start, end, forced_end), words, strict=True)
    )
    tail, count = max(parts, key=len), settings.num_thinking_tokens
    for draft in drafts:
        tail.append(draft)
        if tail[-len(end) :] == end or tail[-len(forced_end) :] == forced_end:
            count = -1
        elif tail[-len(start) :] == start:
            count = 0
        elif count >= 0:
            count += 1
    if count < settings.thinking_token_budget:
        return None
    return forced_end[max(n for n in range(len(forced_end)) if n == 0 or tail[-n:] == forced_end[:n])]


def masked_logits(
    logits: np.ndarray, request: UnpackedRequest, drafts: list[int], grammar: np.ndarray | None
) -> np.ndarray:
    """A forced token overrides every other mask."""
    if (forced := forced_token(request, drafts)) is not None:
        return np.where(np.arange(len(logits)) == forced, logits, -np.inf)
    settings, tables, logits = request.settings, request.tables, logits.copy()
    if settings.has_allowed_ids:
        logits[_bits(tables.disallowed, len(logits), beyond=True)] = -np.inf
    if grammar is not None:
        logits[~_bits(grammar, len(logits), beyond=False)] = -np.inf
    output = [token - 1 for token in tables.recent_outputs[::-1].tolist()] + drafts
    word: list[int] = []
    for entry in tables.bad_words[: settings.num_bad_word_tokens].tolist():
        place, token = divmod(entry, layout.MAX_VOCAB_SIZE)
        if place > 1:
            word.append(token)
            continue
        if output[len(output) - len(word) :] == word and token < len(logits):
            logits[token] = -np.inf
        word = []
    return logits


def adjusted_logits(
    logits: np.ndarray, request: UnpackedRequest, drafts: list[int], grammar: np.ndarray | None
) -> np.ndarray:
    """Applies masks, bias and penalties. `drafts` are outputs that the history does not hold yet.

    This is in float32, step for step as in the other back ends. Under a penalty of 1.1, 16.5 comes within a
    rounding of 15, and their order may decide which of them top-k keeps.
    """
    settings, tables = request.settings, request.tables
    logits = masked_logits(logits, request, drafts, grammar).astype(np.float32)
    for token, bias in zip(tables.bias_ids[: settings.num_biases], tables.bias_values, strict=False):
        if token < len(logits):
            logits[token] = -np.inf if bias == -np.inf else logits[token] + bias
    if settings.has_penalties:
        counts = np.zeros_like(logits)
        for token, count in _output_counts(request, drafts).items():
            counts[token : token + 1] = count
        is_seen = _bits(tables.in_prompt, len(logits), beyond=False) | (counts > 0)
        penalty = np.float32(settings.repetition_penalty)
        logits = np.where(is_seen, logits * np.where(logits > 0, 1 / penalty, penalty), logits)
        generated = logits - settings.frequency_penalty * counts - settings.presence_penalty
        logits = np.where(counts > 0, generated, logits)
    if settings.min_tokens_left > len(drafts):
        held_back = np.where(np.isin(np.arange(len(logits)), request.stop_token_ids), -np.inf, logits)
        logits = held_back if held_back.max() > -np.inf else logits
    return logits.astype(np.float64)


def kept_set(logits: np.ndarray, settings: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids that min-p, top-k and top-p keep, best first, and their scores."""
    if settings.temperature <= 0 or logits.max() == np.inf:
        return np.array([logits.argmax()]), np.zeros(1)
    ranked = np.argsort(-logits, kind="stable")
    scores = (logits[ranked] - logits.max()) / settings.temperature
    num_kept = int(np.count_nonzero((scores > -np.inf) & (scores >= np.log(settings.min_p))))
    if settings.top_k > 0:
        num_kept = min(num_kept, settings.top_k)
    if settings.top_p < 1:
        mass = np.cumsum(np.exp(scores[:num_kept]))
        num_kept = 1 + int(np.count_nonzero(mass[:-1] < settings.top_p * TOP_P_ROUNDING * mass[-1]))
    return ranked[:num_kept], scores[:num_kept]


def distribution(
    raw: np.ndarray, request: UnpackedRequest, drafts: list[int], grammar: np.ndarray | None
) -> Distribution:
    settings, logits = request.settings, adjusted_logits(raw, request, drafts, grammar)
    num_distinct = max(settings.num_distinct_outputs, len(_output_counts(request, drafts)))
    if settings.has_penalties and num_distinct > len(request.tables.output_ids):
        status = Status.HISTORY_FULL
    elif np.isnan(raw).any():
        status = Status.NAN_LOGITS
    elif logits.max() == -np.inf:
        status = Status.NO_TOKEN_LEFT
    else:
        return Distribution(Status.OK, raw, logits, *kept_set(logits, settings))
    return Distribution(status, raw, logits, np.zeros(0, int), np.zeros(0))


def draw(ids: np.ndarray, scores: np.ndarray, key: Key) -> int:
    """The Gumbel-max trick: the argmax of the scores plus noise follows their softmax."""
    return int(ids[np.argmax(scores + gumbel(key, ids.astype(np.uint32)))])


def verified_tokens(
    targets: list[Distribution],
    q: list[np.ndarray | None],
    drafts: list[int],
    keys: list[Key],
    is_block: bool,
) -> list[int]:
    """Returns a token, or minus a status, for each position. They are emitted while they match the drafts.

    With p the target's distribution and q the drafter's, `rejection` (Leviathan et al. 2023,
    arXiv:2211.17192) accepts a draft x with probability min(1, p(x) / q(x)), and else draws from
    max(p - q, 0). `block` (Sun et al. 2024, arXiv:2403.10444) carries those ratios forward as a weight w,
    keeps the longest prefix that passes its test, and draws from max(w p - q, 0). A position with no usable
    q draws from p, which is exact too.
    """
    tokens, weight, num_standing = [], 1.0, 0
    for index, (target, key) in enumerate(zip(targets, keys, strict=True)):
        token = -int(target.status) or draw(target.kept, target.scores, key)
        drafter, mass, next_weight = q[index], weight, np.nan  # NaN: the block has ended
        if drafter is not None and not target.status and weight >= 0:
            p = np.zeros(len(drafter))
            p[target.kept] = _softmax(target.scores)
            ratio, residual = p[drafts[index]] / drafter[drafts[index]], np.maximum(weight * p - drafter, 0)
            mass, next_weight = residual.sum(), min(weight * ratio, 1.0)
            if not is_block and _uniform(key) < ratio:
                token = drafts[index]
            elif mass > 0:
                token = draw(target.kept, np.log(residual[target.kept]), key)
        if is_block:
            if weight == 1 or _uniform(key) * (mass + 1 - weight) < mass:
                num_standing = index
            weight = next_weight
        tokens.append(token)
    return drafts[:num_standing] + tokens[num_standing:]


def logprobs_of(
    target: Distribution, token: int, request: UnpackedRequest, mode: str
) -> tuple[float, int, np.ndarray, np.ndarray]:
    """Returns the token's logprob and rank, and the ids and logprobs of the best or the listed tokens."""
    settings, is_raw = request.settings, mode.startswith("raw")
    logits = target.raw if is_raw else target.adjusted
    if is_raw or (settings.temperature <= 0 and mode != "processed"):
        ranked, temperature = np.argsort(-logits, kind="stable"), 1.0
        ranked = ranked[logits[ranked] > -np.inf]
        scores = np.where(ranked == ranked[0], 0.0, logits[ranked] - logits.max())
        scores[np.isnan(scores)] = -np.inf  # a second +inf
    else:
        ranked, scores, temperature = target.kept, target.scores, settings.temperature
    values = np.full(len(logits) + 1, -np.inf)  # the last stands for listed ids that the logits do not have
    is_logits = mode.endswith("logits")
    values[ranked] = logits[ranked] / temperature if is_logits else scores - np.log(np.exp(scores).sum())
    top = (request.tables.logprob_token_ids if settings.has_logprob_token_ids else ranked)[
        : settings.num_logprobs
    ]
    rank = np.count_nonzero(logits[ranked] >= logits[token])
    return values[token], int(rank), top, values.take(top, mode="clip")


def _run(call: Call, options: Options) -> Answer:
    """`run_on_host`, from inside a JAX program."""
    kept = jax.ShapeDtypeStruct((call.num_requests, options.vocab_size), np.float32)
    shapes = _as_called(_empty_output(call, options), options), kept if options.keeps_logits else None
    output, kept_logits = jax.pure_callback(functools.partial(run_on_host, options=options), shapes, call)
    return Answer(output, np.zeros(call.num_requests, np.int32), kept_logits)


BACKEND = Backend(
    name="reference",
    parameters=BASE_PARAMETERS
    | {"allowed_token_ids", "bad_words_token_ids", "min_tokens"}
    | {"thinking_token_budget", "trace_decode_token_ids"},
    run=_run,
)


@np.errstate(all="ignore")
def run_on_host(call: Call, options: Options) -> tuple[Any, np.ndarray | None]:
    """Returns the call's output, and for `keeps_logits` the logits that were drawn from."""
    call, slots = jax.tree.map(np.asarray, call), call.num_drafts + 1
    output = _empty_output(call, options)
    starts = slots * np.arange(call.num_requests + 1) if call.cu_num_logits is None else call.cu_num_logits
    kept = np.full((call.num_requests, options.vocab_size * options.keeps_logits), -np.inf, np.float32)
    for index in range(call.num_requests):
        request = _request(call, index)
        first, end = starts[index : index + 2]
        is_padding = options.method is not None and not request.settings.is_request
        if is_padding or first == end or (call.in_prefill is not None and call.in_prefill[index]):
            continue
        drafts = [] if call.drafts is None else call.drafts[index, : max(end - first - 1, 0)].tolist()
        drafts = drafts[: [draft < 0 for draft in [*drafts, -1]].index(True)]
        targets: list[Distribution] = []
        tokens = [-int(Status.TOO_MANY_ROWS)]
        if 0 < end - first <= slots and end <= call.logits.size // call.logits.shape[-1]:
            targets, tokens = _positions(call, options, index, request, first, drafts)
        for slot, token in enumerate(tokens[: request.settings.max_tokens_left if options.method else 1]):
            if token < 0:
                output.status[index] = -token
                break
            if capacity := call.mask_capacity(options):
                if len(kept_ids := np.sort(targets[slot].kept)) > capacity:
                    output.status[index] = Status.SAMPLING_MASK_FULL
                    break
                output.sampling_mask[index, slot, : len(kept_ids)] = kept_ids
            output.token_ids[index, slot] = token
            output.num_sampled[index] += 1
            if request.settings.num_logprobs >= 0:
                sampled, rank, top_ids, top = logprobs_of(
                    targets[slot], token, request, options.logprobs_mode
                )
                output.logprobs.sampled[index, slot], output.logprobs.rank[index, slot] = sampled, rank
                output.logprobs.top_token_ids[index, slot, : len(top)] = top_ids
                output.logprobs.top_logprobs[index, slot, : len(top)] = top
            if options.keeps_logits:
                kept[index, targets[0].kept] = targets[0].adjusted[targets[0].kept]
            if drafts[slot : slot + 1] != [token] or token in request.stop_token_ids:
                break
        output.num_rejected[index] = len(drafts) + 1 - output.num_sampled[index]
    return _as_called(output, options), kept if options.keeps_logits else None


def gumbel(key: Key, token_ids: np.ndarray) -> np.ndarray:  # u32 -> f64
    groups = noise.group_of(token_ids)
    minimum = _exponential(noise.minimum_bits(key, groups)) / noise.GROUP_SIZE
    own = _exponential(noise.random_bits(key, token_ids))
    return -np.log(minimum + np.where(token_ids == noise.holder_of(key, groups), 0.0, own))


def _positions(
    call: Call, options: Options, index: int, request: UnpackedRequest, first_row: int, drafts: list[int]
) -> tuple[list[Distribution], list[int]]:
    def row(array: np.ndarray, slot: int) -> np.ndarray:
        return array.reshape(-1, array.shape[-1])[first_row + slot]

    def floats(logits: np.ndarray) -> np.ndarray:  # TPUs and CPUs flush subnormals to zero
        logits = logits[: options.vocab_size].astype(np.float32).astype(np.float64)
        return np.where(np.abs(logits) < np.finfo(np.float32).tiny, 0.0, logits)

    def drafter(slot: int) -> np.ndarray | None:
        if call.draft_logits is None or slot == len(drafts) or request.settings.temperature <= 0:
            return None
        logits = floats(call.draft_logits[index, slot])
        q = _softmax((logits - logits.max()) / request.settings.temperature)
        return q if drafts[slot] < len(q) and q[drafts[slot]] >= np.finfo(np.float32).tiny else None

    stream = 0 if call.stream is None else np.broadcast_to(call.stream, call.num_requests)[index]
    targets, q, keys = [], [], []
    for slot in range(len(drafts) + 1):
        grammar = None if call.grammar_bitmask is None else row(call.grammar_bitmask, slot)
        targets.append(distribution(floats(row(call.logits, slot)), request, drafts[:slot], grammar))
        q.append(drafter(slot))
        keys.append(_key(request.settings, int(stream), int(call.positions[index]), slot, options.method))
    return targets, verified_tokens(targets, q, drafts, keys, options.method == "block")


def _key(settings: Any, stream: int, first_position: int, slot: int, method: str | None) -> Key:
    words = (settings.seed_low, settings.seed_high, stream, first_position, first_position + slot)
    low, high, stream_word, first, position = (np.array([word % 2**32], np.uint32) for word in words)
    if method in (None, "coupled"):
        return noise.row_key(low, high, stream_word, position)
    return noise.private_key(low, high, first ^ noise.mix(stream_word), position)


def _request(call: Call, index: int) -> UnpackedRequest:
    words = packed_of(call.meta)[index]
    floats, integers, stops = np.split(words, [layout.NUM_FLOAT_COLUMNS, layout.FIRST_STOP_COLUMN])
    settings = Settings._make(floats.view(np.float32).tolist() + integers.tolist())
    tables = Tables._make(table[index] for table in tables_of(call.meta))
    return UnpackedRequest(settings, stops[stops >= 0].tolist(), tables)


def _output_counts(request: UnpackedRequest, drafts: list[int]) -> collections.Counter[int]:
    size, tables = request.settings.num_distinct_outputs, request.tables
    counted = dict(zip(tables.output_ids[:size].tolist(), tables.output_counts[:size].tolist(), strict=True))
    return collections.Counter(counted) + collections.Counter(drafts)


def _bits(words: np.ndarray, size: int, beyond: bool) -> np.ndarray:  # bool[size]
    bits = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), bitorder="little")[:size]
    return np.pad(bits.astype(bool), (0, size - len(bits)), constant_values=beyond)


def _softmax(scores: np.ndarray) -> np.ndarray:
    return np.exp(scores) / np.exp(scores).sum()


def _exponential(bits: np.ndarray) -> np.ndarray:
    return -np.log1p(-np.minimum((bits + 0.5) / 2**32, noise.LARGEST_UNIFORM))


def _uniform(key: Key) -> float:
    bits = noise.random_bits(key, np.full(1, noise.MINIMUM_TAG | noise.HOLDER_TAG, np.uint32))
    return min((float(bits[0]) + 0.5) / 2**32, noise.LARGEST_UNIFORM)


def _empty_output(call: Call, options: Options) -> Any:
    slots = (call.num_requests, call.num_drafts + 1)
    top = (*slots, call.meta.capacities.max_logprobs)
    logprobs: Any = (np.full(slots, -np.inf, np.float32), np.zeros(slots, np.int32))
    logprobs += (np.full(top, -1, np.int32), np.full(top, -np.inf, np.float32))
    token_ids: Any = np.full(slots, -1, np.int32)
    counts: Any = np.zeros((3, call.num_requests), np.int32)
    capacity = call.mask_capacity(options)
    mask: Any = np.full((*slots, capacity), -1, np.int32) if capacity else None
    return VerifyOutput(token_ids, Logprobs(*logprobs), *(*counts, mask))


def _as_called(output: VerifyOutput, options: Options) -> SampleOutput | VerifyOutput:
    if options.method is not None:
        return output
    token_ids, logprobs, mask = jax.tree.map(
        lambda x: x[:, 0], (output.token_ids, output.logprobs, output.sampling_mask)
    )
    return SampleOutput(token_ids, output.status, logprobs, mask)
