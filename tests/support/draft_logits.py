"""The logits of one of vLLM's speculators, wrapped or not, by the text that it drafted from."""

import torch

from harness.engine import greedy


def note_draft_logits(e):
    """A dict that gains [depth, vocabulary] for each text. A graph's replay would add nothing."""
    speculator, steps, noted = e.runner.speculator, [], {}
    propose = speculator.propose
    if hasattr(speculator, "_sample_logits"):  # DSpark's, with the bias of the token before.
        sample = speculator._sample_logits

        def noting(logits, *args):
            steps.append(logits.clone())
            return sample(logits, *args)

        speculator._sample_logits = noting
    else:
        compute = speculator.compute_draft_logits
        speculator.compute_draft_logits = lambda *args: (steps.append(compute(*args)), steps[-1])[1]

    def recorded(*args, **kwargs):
        steps.clear()
        tokens = propose(*args, **kwargs)
        if args and steps:
            states, (batch, num_sampled) = e.runner.req_states, (args[0], args[5])
            by_request = torch.stack(steps, 1).reshape(batch.num_reqs, -1, steps[0].shape[1])
            for req_idx, logits, count in zip(
                batch.idx_mapping, by_request, num_sampled, strict=True
            ):
                text = states.all_token_ids.gpu[req_idx, : states.total_len.gpu[req_idx]]
                if count and len(logits) == speculator.num_speculative_steps:
                    noted.setdefault(tuple(text.tolist()), logits)
        return tokens

    speculator.propose = recorded
    return noted


def texts_after_a_branch(e, outputs):
    for output in outputs:
        text = (*output.prompt_token_ids, *output.outputs[0].token_ids)
        for anchor, tree in e.trees(output).items():
            if tree.follows_a_branch and anchor < len(text):
                yield text[: anchor + 1]


def largest_difference(noted, texts, builtin):
    """From `builtin`, an engine without the key. It reads each greedy text as a fresh prompt."""
    expected = note_draft_logits(builtin)
    builtin.generate([list(text[:-1]) for text in texts], greedy(3, logprobs=None))
    differences = [(noted[text] - expected[text]).nan_to_num(0.0).abs().max() for text in texts]
    return max(differences).item()
