"""An EAGLE draft loop for a torch model. Under torch_xla each step is one graph, which is compiled once.

Run it with the `xla` extra: PJRT_DEVICE=CPU python examples/torch_eagle.py (or PJRT_DEVICE=TPU).
The two models are toys of one layer, so that it needs no download.
"""

import torch
import torch_xla
from torch import nn
from torch.nn import functional

from tpu_spec import SamplingParams, TPUSupportedSamplingMetadata, sample, verify

VOCAB, WIDTH, MAX_LENGTH, NUM_DRAFTS = 256, 32, 64, 2


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x, start, cache):  # [B, n, D]; [B]: the first row's position; [B, MAX_LENGTH, 2 * D]
        """Rejected drafts need no undoing: their cache entries are overwritten before they are read."""
        positions = start[:, None, None] + torch.arange(x.shape[1], device=x.device)[:, None]
        query, entry = self.qkv(x).split([WIDTH, 2 * WIDTH], dim=2)
        cache = cache.scatter(1, positions.long().expand_as(entry), entry)
        is_visible = torch.arange(MAX_LENGTH, device=x.device) <= positions
        x = x + functional.scaled_dot_product_attention(query, *cache.chunk(2, dim=2), is_visible)
        return x + self.mlp(x), cache


class Target(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.layer = nn.Embedding(VOCAB, WIDTH), Layer()
        self.lm_head = nn.Linear(WIDTH, VOCAB)
        nn.init.normal_(self.lm_head.weight, std=0.5)

    def forward(self, tokens, start, cache):
        return self.layer(self.embed(tokens), start, cache)


class Head(nn.Module):
    """From the target's hidden state at t and the token at t + 1, predicts its hidden state at t + 1."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.embed, self.fc, self.layer = target.embed, nn.Linear(2 * WIDTH, WIDTH), Layer()

    def forward(self, hidden, next_tokens, start, cache):
        return self.layer(self.fc(torch.cat([hidden, self.embed(next_tokens)], dim=2)), start, cache)


def empty_state(num_rows, device="cpu"):
    return torch.zeros(num_rows, dtype=torch.int32).to(device), torch.zeros(
        num_rows, MAX_LENGTH, 2 * WIDTH
    ).to(device)


def make_models() -> tuple[Target, Head]:
    torch.manual_seed(0)
    target = Target().requires_grad_(False)
    head = Head(target)
    optimiser = torch.optim.Adam([*head.fc.parameters(), *head.layer.parameters()], lr=0.01)
    for tokens in torch.randint(VOCAB, (150, 8, 32)):
        hidden, _ = target(tokens, *empty_state(8))
        predicted, _ = head(hidden[:, :-1], tokens[:, 1:], *empty_state(8))
        optimiser.zero_grad()
        functional.mse_loss(predicted, hidden[:, 1:]).backward()
        optimiser.step()
    return target, head


def step(target, head, meta, tokens, start, target_cache, head_cache):
    """`tokens` [B, 1 + K] holds each request's newest token, which is at `start`, and its drafts."""
    hidden, target_cache = target(tokens.clamp(min=0), start, target_cache)
    result = verify(target.lm_head(hidden), tokens[:, 1:], meta, start + 1)
    meta = meta.advance(result.token_ids)

    # The head reads every slot, rejected or not, so that no shape depends on how many drafts stood.
    hidden, head_cache = head(hidden, result.token_ids.clamp(min=0), start, head_cache)
    last = (result.num_sampled - 1).clamp(min=0).long()[:, None]
    hidden = hidden.gather(1, last[:, :, None].expand(-1, 1, WIDTH))
    start, drafted, draft_meta = start + result.num_sampled, [result.token_ids.gather(1, last)], meta
    for index in range(NUM_DRAFTS):
        if index:
            draft_meta = draft_meta.advance(drafted[-1])
            hidden, head_cache = head(hidden, drafted[-1].clamp(min=0), start + index - 1, head_cache)
        # The same metadata and position give the draft the target's noise, so the two often agree.
        drafted.append(sample(target.lm_head(hidden[:, 0]), draft_meta, start + index + 1).token_ids[:, None])
    return result.token_ids, (meta, torch.cat(drafted, dim=1), start, target_cache, head_cache)


@torch.no_grad()
def generate(target, head, prompts, params):  # prompts: [B, n]
    """Returns each request's tokens, and the number of steps. Every request needs `max_tokens`."""
    device = torch_xla.device()
    target, head = target.to(device), head.to(device)
    meta = TPUSupportedSamplingMetadata.from_params(
        params, len(prompts), VOCAB, prompt_token_ids=prompts.tolist(), device=device
    )
    tokens = functional.pad(prompts[:, -1:], (0, NUM_DRAFTS), value=-1).int().to(device)
    prompts, (start, cache) = prompts.to(device), empty_state(len(prompts), device)
    hidden, target_cache = target(prompts[:, :-1], start, cache)
    _, head_cache = head(hidden, prompts[:, 1:], start, cache)
    state = (meta, tokens, start + prompts.shape[1] - 1, target_cache, head_cache)
    torch_xla.sync()

    outputs, num_steps = [[] for _ in params], 0
    while any(len(output) < request.max_tokens for output, request in zip(outputs, params, strict=True)):
        emitted, state = step(target, head, *state)
        torch_xla.sync()
        num_steps += 1
        for output, row in zip(outputs, emitted.tolist(), strict=True):
            output += [token for token in row if token >= 0]
    return outputs, num_steps


PROMPTS = torch.arange(16).reshape(4, 4)
PARAMS = [
    SamplingParams(temperature=0, max_tokens=40),
    SamplingParams(temperature=0.8, top_p=0.9, seed=1, max_tokens=40),
    SamplingParams(min_p=0.05, repetition_penalty=1.5, seed=2, max_tokens=40),
    SamplingParams(top_k=20, logit_bias={7: 3}, seed=3, max_tokens=25),
]

if __name__ == "__main__":
    texts, steps = generate(*make_models(), PROMPTS, PARAMS)
    print(*texts, f"{max(map(len, texts))} tokens in {steps} target steps", sep="\n")
