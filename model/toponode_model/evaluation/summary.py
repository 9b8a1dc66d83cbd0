"""The conclusion of an evaluation: the paragraphs that open the model card and that are printed."""

from collections.abc import Iterator

from toponode_model.confidence_intervals import format_auc, format_proportion
from toponode_model.evaluation.results import BundleResults, EvaluationResults
from toponode_model.evaluation.statistics import CHANCE_AUC
from toponode_model.evaluation_record import Evaluation, Origin, Outcome
from toponode_model.manifest import Manifest
from toponode_model.records import Estimate
from toponode_model.validation import MIN_SCANNER_PATIENTS

_OUTCOME_VERBS = {
    Outcome.PASSED: "passes",
    Outcome.FAILED: "fails",
    Outcome.INCONCLUSIVE: "is inconclusive",
}


def summarize_bundle_results(results: BundleResults, manifest: Manifest) -> list[str]:
    """Return the conclusion for a bundle, whose `manifest` already includes the new evaluation."""
    return [
        *_describe_validation_status(manifest),
        _describe_outcome(results.evaluation),
        *_describe_caveats(results, manifest),
        *_describe_metrics(results),
        *_describe_controls(results),
    ]


def summarize_score_results(results: EvaluationResults) -> list[str]:
    """Return the conclusion for another model's scores."""
    return [
        "A score table cannot validate a model, because Toponode cannot determine whether the "
        "model was trained on these patients.",
        _describe_outcome(results.evaluation),
        *_describe_metrics(results),
    ]


def _describe_validation_status(manifest: Manifest) -> Iterator[str]:
    status = manifest.validation_status
    if not status.validated:
        yield f"This bundle is not validated: {'; '.join(status.unmet_reasons)}."
        yield status.next_step
        return
    yield "This bundle is validated. It is still for research, and does not rule out a polyp."
    if status.scanners:
        yield f"The validation applies to {', '.join(status.scanners)}, and to no other scanner."
    else:
        yield (
            "The validation applies to no scanner yet, so the bundle's reports count as "
            f"unvalidated. A passing cohort needs {MIN_SCANNER_PATIENTS} patients with polyps and "
            "as many without from the same scanner."
        )
    if manifest.reports_size:
        yield "The bundle reports polyp size."
    elif len(manifest.classes) > 2:
        yield f"The bundle does not report polyp size: {' and '.join(status.size_shortfalls)}."


def _describe_outcome(evaluation: Evaluation) -> str:
    if evaluation.disqualifiers:
        return f"This evaluation does not count: {'; '.join(evaluation.disqualifiers)}."
    is_external_pass = evaluation.outcome is Outcome.PASSED and not evaluation.held_out
    if is_external_pass and evaluation.second_cohort_disqualifiers:
        return (
            "The metrics meet the criteria, but this data set does not count as a second cohort: "
            f"{evaluation.second_cohort_disqualifiers[0]}."
        )
    text = f"This evaluation {_OUTCOME_VERBS[evaluation.outcome]}"
    if evaluation.shortfalls:
        text += f": {'; '.join(evaluation.shortfalls)}"
    text += "."
    if evaluation.widened:
        text += (
            " Its confidence intervals are widened, because this data set has been used for "
            f"{evaluation.looks} evaluations."
        )
    return text


def _describe_caveats(results: BundleResults, manifest: Manifest) -> Iterator[str]:
    """Yield a warning for each way in which the cohort may not be independent of the training."""
    evaluation = results.evaluation
    if not evaluation.held_out and _is_same_origin(evaluation.origin, manifest.training.origin):
        yield (
            "According to the DICOM headers, these patients are from the same site and period as "
            "the training data. The results say little about other sites or periods."
        )
    if not evaluation.ids_compared:
        yield (
            "Patient IDs were not compared, because the data set that trained the bundle is not "
            "available, so a later study of a training patient would go undetected. To record "
            "where that data set is, run `toponode evaluate BUNDLE DATASET --held-out`."
        )
    if not evaluation.unseen:
        yield (
            "These metrics are inflated by data leakage. The paper's protocol augments the images "
            f"before it splits them, so {results.test_images_with_siblings} of the "
            f"{results.images.images} test images have a copy in the training set. A network can "
            "score well by memorizing them."
        )


def _is_same_origin(origin: Origin, training_origin: Origin) -> bool:
    """Return True unless `origin` has a new site, or a period disjoint from the training's."""
    if not set(origin.sites) <= set(training_origin.sites):
        return False
    if not origin.months or not training_origin.months:
        return True
    overlap_start = max(origin.months[0], training_origin.months[0])
    overlap_end = min(origin.months[-1], training_origin.months[-1])
    return overlap_start <= overlap_end


def _describe_metrics(results: EvaluationResults) -> Iterator[str]:
    metrics = results.patients
    yield (
        f"Among {metrics.with_polyps} patients with polyps and {metrics.without_polyps} without, "
        f"sensitivity is {format_proportion(metrics.sensitivity)}, specificity is "
        f"{format_proportion(metrics.specificity)} and the AUC is {format_auc(metrics.auc)}."
    )
    if metrics.auc and _includes_chance(metrics.auc):
        yield f"That AUC is not distinguishable from chance, which is {CHANCE_AUC:.2f}."
    if metrics.not_assessed:
        yield (
            f"The model did not assess {metrics.not_assessed} of these patients. Each of them "
            "counts as misclassified."
        )
    if results.patients_left_out:
        yield (
            f"Further patients who were excluded from the metrics: {results.patients_left_out}. "
            "The model card gives the reasons."
        )
    yield _describe_shortcut_baseline(results)
    if results.evaluation.synthetic:
        yield "The images are synthetic, so none of this shows that real polyps can be found."


def _describe_shortcut_baseline(results: EvaluationResults) -> str:
    subject = "The shortcut baseline, a model that cannot see a polyp,"
    baseline_auc = results.shortcuts_auc
    if baseline_auc.low <= CHANCE_AUC:
        return f"{subject} finds no shortcut in this data set: AUC {format_auc(baseline_auc)}."
    text = (
        f"{subject} predicts the label with AUC {format_auc(baseline_auc)}. "
        f"Its most predictive feature is {results.most_telling_shortcut}."
    )
    auc_difference = results.evaluation.auc_over_shortcuts
    if auc_difference and auc_difference.low > 0:
        return f"{text} The evaluated model is better, but may owe part of its AUC to a shortcut."
    return (
        f"{text} The evaluated model is not significantly better, so it may have learned a "
        "shortcut."
    )


def _describe_controls(results: BundleResults) -> Iterator[str]:
    if results.shuffled_labels and (shuffled_auc := results.shuffled_labels.auc):
        text = f"The same training on shuffled labels gives an AUC of {format_auc(shuffled_auc)}"
        if _includes_chance(shuffled_auc):
            yield f"{text}, which is consistent with chance, as expected."
        else:
            yield (
                f"{text}, which differs from chance. This is a single run, but it shows that such "
                "an AUC can arise by accident."
            )
    if results.cross_validation:
        yield (
            f"In {results.folds}-fold cross-validation, which evaluates the training settings and "
            f"not these weights, the AUC is {format_auc(results.cross_validation.auc)}."
        )


def _includes_chance(auc: Estimate) -> bool:
    return auc.low <= CHANCE_AUC <= auc.high
