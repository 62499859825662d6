"""Training of an NPD cascade: augmentation, window sampling, regression trees and boosting."""
