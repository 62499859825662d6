"""The CB-VGG paper's claims and the user's solvers, tested as paired differences in accuracy."""

from dataclasses import dataclass, replace

from faceverify.evaluation.scores import Scores
from faceverify.experiments.cbvgg.evaluation import PAPER_ALPHA
from faceverify.experiments.cbvgg.results import Results
from faceverify.experiments.config import IMPROVED_NET, NET_TITLES, get_net_title
from faceverify.experiments.verdicts import Difference, compute_difference

SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "not distinguishable at this scale"


@dataclass(frozen=True)
class Verdict:
    """An entry of verdicts.json. `training_noise_unknown` marks a comparison of two nets with one seed."""

    claim: str
    comparison: str
    benchmark: str
    accuracy: Difference
    eer: Difference
    verdict: str
    training_noise_unknown: bool = False


def evaluate_claims(results: Results) -> list[Verdict]:
    """Return a verdict per claim and benchmark for which `results` has the candidate and the reference scores."""
    net, nets = results.main_net, results.run["nets"]
    iteration_counts = {nets.get(name, {}).get("schedule", {}).get("iterations") for name in ("cbvgg", "half")}
    updates = "at equal updates" if len(iteration_counts) == 1 else "with fewer updates for half"
    user_claims = [
        (f"{title} beats CB-VGG", f"{title} - CB-VGG, at equal epochs", (name, "fc7"), ("cbvgg", "fc7"))
        for name, title in zip(results.user_nets, map(get_net_title, results.user_nets), strict=True)
    ]
    verdicts = []
    for claim, comparison, candidate_key, reference_key in (
        *user_claims,
        ("The branch helps", f"{NET_TITLES['cbvgg']} - {NET_TITLES['vgg']}", ("cbvgg", "fc7"), ("vgg", "fc7")),
        ("Fusion helps", "fusion - fc7", (net, "fusion"), (net, "fc7")),
        # The claim is that alpha must be below 0.5, so the paper's alpha is compared with that boundary.
        ("fc7 should outweigh fc6", "alpha 0.15 - 0.5 (equal weights)", (net, "fusion"), (net, "alpha-0.5")),
        ("LMNN helps", "fusion, with - without", (net, "fusion-lmnn"), (net, "fusion")),
        ("LMNN helps", "one layer, with - without", (net, "fc7-lmnn"), (net, "fc7")),
        ("More data helps", f"all - half the identities, {updates}", ("cbvgg", "fc7"), ("half", "fc7")),
        ("Crops help", "random - centre crops", ("cbvgg", "fc7"), ("centre", "fc7")),
        ("Our recipe helps", "improved - the paper's, at equal updates", (IMPROVED_NET, "fc7"), ("cbvgg", "fc7")),
    ):
        for benchmark in results.benchmarks:
            candidate, reference = (results.scores.get((*key, benchmark)) for key in (candidate_key, reference_key))
            if candidate and reference:
                verdict = _create_verdict(claim, comparison, candidate, reference)
                is_unreplicated = candidate_key[0] != reference_key[0] and len(candidate) == 1
                verdicts.append(replace(verdict, training_noise_unknown=is_unreplicated))
    if sweep := results.alpha_sweep:
        paper_scores = sweep.pop(PAPER_ALPHA)
        gains = {alpha: compute_difference(paper_scores, sweep[alpha], "accuracy", len(sweep)) for alpha in sweep}
        # The least favourable comparison decides, so the claim is supported only if it holds against every alpha.
        alpha = min(gains, key=lambda alpha: (gains[alpha].significant_sign, gains[alpha].mean))
        comparison = f"{PAPER_ALPHA} - {alpha}, the strongest of {len(sweep)} others"
        claim = f"{PAPER_ALPHA} is the best alpha"
        verdicts.append(_create_verdict(claim, comparison, paper_scores, sweep[alpha], comparison_count=len(sweep)))
    return verdicts


def _create_verdict(
    claim: str, comparison: str, candidate: list[Scores], reference: list[Scores], comparison_count: int = 1
) -> Verdict:
    accuracy, eer = (compute_difference(candidate, reference, name, comparison_count) for name in ("accuracy", "eer"))
    verdict = {1: SUPPORTED, -1: CONTRADICTED, 0: INCONCLUSIVE}[accuracy.significant_sign]
    return Verdict(claim, comparison, candidate[0].name, accuracy, eer, verdict)
