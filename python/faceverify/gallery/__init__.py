"""Open-set identification among enrolled people, at a calibrated rate of naming a stranger."""

from faceverify.gallery.gallery import Gallery
from faceverify.gallery.results import EnrollmentSummary, Identification

__all__ = ["EnrollmentSummary", "Gallery", "Identification"]
