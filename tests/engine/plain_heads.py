"""Draft heads in plain torch, with no cache: every draft is recomputed from the whole sequence."""

import torch
from torch.nn import functional


class PlainHead:
    def __init__(self, kind, config, tensors, target):
        """`target` is a `transformers` model. `kind` is eagle, eagle3, mimo or deepseek."""
        self.kind, self.config, self.target = kind, config, target
        self.tensors = {name: torch.tensor(tensor) for name, tensor in tensors.items()}

    def linear(self, name, x):
        return functional.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def norm(self, name, x):
        weight = self.tensors.get(f"{name}.weight")
        return (
            x if weight is None else functional.rms_norm(x, weight.shape, weight, self.config["rms_norm_eps"])
        )

    def block(self, prefix, residual, normed):
        size = self.config["head_dim"]
        angles = torch.arange(len(normed))[:, None] * self.config["rope_theta"] ** (
            -torch.arange(0, size, 2) / size
        )

        def heads(name):
            x = self.norm(
                f"{prefix}.self_attn.{name}_norm",
                self.linear(f"{prefix}.self_attn.{name}_proj", normed).unflatten(1, (-1, size)),
            )
            x = x.transpose(0, 1)
            turned = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
            return x if name == "v" else torch.cat([turned.real, turned.imag], dim=-1)

        mixed = functional.scaled_dot_product_attention(*map(heads, "qkv"), is_causal=True, enable_gqa=True)
        y = residual + self.linear(f"{prefix}.self_attn.o_proj", mixed.transpose(0, 1).flatten(1))
        x = self.norm(f"{prefix}.post_attention_layernorm", y)
        gated = functional.silu(self.linear(f"{prefix}.mlp.gate_proj", x)) * self.linear(
            f"{prefix}.mlp.up_proj", x
        )
        return y + self.linear(f"{prefix}.mlp.down_proj", gated)

    def target_states(self, tokens):
        """Each layer's input, the last layer's output, and that output after the final norm."""
        seen = []
        modules = [*self.target.model.layers, self.target.model.norm]
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
            for module in modules
        ]
        final = self.target.model(torch.tensor([tokens])).last_hidden_state[0]
        for hook in hooks:
            hook.remove()
        return seen, final

    def first_states(self, tokens):
        layers, final = self.target_states(tokens)
        if self.kind != "eagle3":
            return final if self.kind == "eagle" or self.config.get("mtp_reads_normed_state") else layers[-1]
        joined = self.norm(
            "input_norm",
            torch.cat([layers[i] for i in self.config["eagle_aux_hidden_state_layer_ids"]], dim=1),
        )
        return self.linear(
            "fc",
            torch.cat([self.norm(f"fc_norm.{i}", x) for i, x in enumerate(joined.chunk(3, dim=1))], dim=1),
        )

    def run(self, states, tokens):
        """Returns the LM head's input and the state to feed back."""
        embedded = self.tensors.get("embed_tokens.weight", self.target.model.embed_tokens.weight)[tokens]
        first = "midlayer" if "midlayer.hidden_norm.weight" in self.tensors else "layers.0"
        if self.kind == "eagle":
            x = self.linear("fc", torch.cat([embedded, states], dim=1))
            return (self.block(first, x, x),) * 2
        if self.kind == "eagle3":
            normed = self.norm(f"{first}.hidden_norm", states)
            residual = normed if self.config.get("norm_before_residual") else states
            out = self.block(
                first, residual, torch.cat([self.norm(f"{first}.input_layernorm", embedded), normed], dim=1)
            )
            for layer in range(1, self.config["num_hidden_layers"]):
                name = f"layers.{layer}"
                inputs = {"input_layernorm": out}
                if f"{name}.hidden_norm.weight" in self.tensors:
                    inputs = {"input_layernorm": embedded, "hidden_norm": out}
                out = self.block(
                    name, out, torch.cat([self.norm(f"{name}.{n}", x) for n, x in inputs.items()], 1)
                )
            return self.norm("norm", out), self.norm("norm", out) if self.config.get("norm_output") else out
        embedded[0] = 0
        if self.kind == "mimo":
            prefix, final_norm = "model.mtp_layers.0", "final_layernorm"
            parts = (
                self.norm(f"{prefix}.hidden_layernorm", states),
                self.norm(f"{prefix}.token_layernorm", embedded),
            )
            x = self.linear(f"{prefix}.input_proj", torch.cat(parts, dim=1))
        else:
            prefix, final_norm = "model.layers.2", "shared_head.norm"
            parts = self.norm(f"{prefix}.enorm", embedded), self.norm(f"{prefix}.hnorm", states)
            x = self.linear(f"{prefix}.eh_proj", torch.cat(parts, dim=1))
        return (
            self.norm(
                f"{prefix}.{final_norm}", self.block(prefix, x, self.norm(f"{prefix}.input_layernorm", x))
            ),
        ) * 2

    def logits(self, output):
        head = self.target.lm_head
        if "d2t" not in self.tensors:
            return self.linear("lm_head", output) if self.kind == "eagle3" else head(output)
        ids = torch.arange(len(self.tensors["d2t"])) + self.tensors["d2t"]
        reduced = self.linear("lm_head", output) if "lm_head.weight" in self.tensors else head(output)[ids]
        return torch.full((head.out_features,), -torch.inf).index_put(
            (ids,), reduced * self.config.get("logit_scale", 1)
        )

    @torch.no_grad()
    def draft_logits(self, sequence, drafts):
        """Returns the logits that each draft is drawn from, when the drafts follow `sequence`."""
        states, rows = self.first_states(sequence[:-1]), []
        for count in range(len(drafts)):
            output, fed_back = self.run(states, sequence[1:] + drafts[:count])
            states = torch.cat([states, fed_back[-1:]])
            rows.append(self.logits(output[-1]))
        return torch.stack(rows).numpy()
