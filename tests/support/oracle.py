"""The sparse layer a token at a time, in float64, from the format's description and none of our code."""

import math

import numpy as np


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def expert(u, up, up_bias, down, down_bias, gate=None):
    hidden = up @ u + (0 if up_bias is None else up_bias)
    hidden = gelu_tanh(hidden) if gate is None else (gate @ u) / (1 + np.exp(-(gate @ u))) * hidden
    return down @ hidden + (0 if down_bias is None else down_bias)


def token_scores(u, router, moe):
    if moe["cosine_scale"] is None:
        logits = router @ u
    else:
        cosines = [row @ u / (np.linalg.norm(row) * np.linalg.norm(u)) for row in router]
        logits = moe["cosine_scale"] * np.array(cosines)
    return 1 / (1 + np.exp(-logits)) if moe["score"] == "sigmoid" else np.exp(logits) / np.exp(logits).sum()


def choices(scores, bias, top_k):
    return [sorted(range(len(s)), key=lambda e: (-(s[e] + bias[e]), e))[:top_k] for s in scores]


def kept(scores, chosen, moe, budget):
    """The (token, expert) pairs that run."""
    tokens, experts, top_k = len(scores), len(scores[0]), len(chosen[0])
    order = sorted(range(tokens), key=lambda t: (-max(scores[t]), t)) if moe["batch_priority"] else range(tokens)
    accepted, loads = [], [0] * experts
    for rank in range(top_k):
        for token in order:
            wanted = chosen[token][rank]
            factor = moe["capacity_factor"]
            if factor is None or loads[wanted] < math.ceil(tokens * top_k * factor / experts):
                loads[wanted] += 1
                accepted.append((token, wanted))
    return accepted[: math.ceil(budget * tokens * top_k)]


def layer(x, tensors, moe, budget=1.0):
    """One guidance branch: x is [T, D], and `tensors` has the keys under `blocks.N.ffn.`."""
    x = x.double().cpu().numpy()
    tensors = {key: tensor.double().cpu().numpy() for key, tensor in tensors.items()}
    parts = ("up.weight", "up.bias", "down.weight", "down.bias")
    y, totals, routed = np.zeros_like(x), np.zeros(len(x)), []
    for group in moe["groups"]:
        prefix = f"groups.{group['name']}."
        scores = [token_scores(token[slice(*group["reads"])], tensors[prefix + "router.weight"], moe) for token in x]
        chosen = choices(scores, tensors[prefix + "router.bias"], group["top_k"])
        totals += [sum(s[e] for e in experts) for s, experts in zip(scores, chosen, strict=True)]
        routed += [(group, prefix, t, e, scores[t][e]) for t, e in kept(scores, chosen, moe, budget)]
    for group, prefix, token, index, score in routed:
        weight = moe["route_scale"] * score / (totals[token] if moe["normalize"] else 1)
        output = expert(x[token, slice(*group["reads"])], *(tensors[prefix + part][index] for part in parts))
        y[token, slice(*group["writes"])] += weight * output
    if moe["shared_width"]:
        y += [expert(token, *(tensors["shared." + part] for part in parts)) for token in x]
    return y
