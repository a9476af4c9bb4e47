from shiftplug._adaptation.evaluation.record import check_predictions, has_predictions, saved_provenance

__all__ = ["check_predictions", "has_predictions", "saved_provenance"]
