"""Published results, in percent, with their sources. None was measured by this project."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class PublishedResult:
    method: str
    source: str
    training_images: str = ""
    accuracy: float | None = None
    eer: float | None = None
    auc: float | None = None
    is_supervised: bool = True


SIAMESE_CITATION = "Solomon, Woubie and Emiru, arXiv:2312.14001"
SIAMESE_TABLE_I_EER = {"baseline": 7.93, "k2": 7.91, "k5": 7.83, "k10": 6.90, "k12": 7.01, "k15": 8.02}
# LFW accuracies as that paper prints them, with its reference numbers. They were not checked against those references.
_ARCFACE = PublishedResult("ArcFace", "Table II [40]", "5.8 M", 99.82)
_COSFACE = PublishedResult("CosFace", "Table II [22]", "5 M", 99.73)
SIAMESE_TABLE_II = (
    PublishedResult("UniformFace", "Table II [39]", "6.1 M", 99.80),
    _ARCFACE,
    PublishedResult("GroupFace", "Table II [41]", "5.8 M", 99.85),
    _COSFACE,
    PublishedResult("Marginal Loss", "Table II [42]", "4 M", 99.48),
    PublishedResult("CurricularFace", "Table II [43]", "3.8 M", 99.80),
    PublishedResult("RegularFace", "Table II [44]", "3.1 M", 99.61),
    PublishedResult("MDCNN", "Table II [45]", "1 M", 99.38),
    PublishedResult("PSO AlexNet TL", "Table II [46]", "14 M", 99.57),
    PublishedResult("Ben Face", "Table II [47]", "0.5 M", 99.20),
    PublishedResult("F²C", "Table II [48]", "5.8 M", 99.83),
    PublishedResult("PCCycleGAN", "Table II [49]", "0.5 M", 99.52, is_supervised=False),
    PublishedResult("CAPG GAN", "Table II [50]", "1 M", 99.37, is_supervised=False),
    PublishedResult("UFace", "Table II [31]", "200 K", 99.40, is_supervised=False),
    PublishedResult("The paper's Siamese net", "Table II", "200 K", 99.67, is_supervised=False),
)

_CFP = "Sengupta et al., Frontal to Profile Face Verification in the Wild, abstract"
_DEEPVISAGE = "Papers with Code's former entry for arXiv:1703.08388; the paper's table was not read"
_FACENET = "Schroff et al., arXiv:1503.03832, abstract; its size is from the CB-VGG paper, Section 3.4"
_LIGHT_CNN = "its authors' README, github.com/AlfredXiangWu/face_verification_experiment"
_ZHAO = "the README of github.com/ZhaoJ9014/High-Performance-Face-Recognition"
BENCHMARK_RESULTS = {
    "LFW": [
        PublishedResult("CB-VGG, as published", "the CB-VGG paper, Sections 4.1 and 4.2", "2.29 M", 99.07),
        PublishedResult("Humans", "Hasnat et al., DeepVisage, arXiv:1703.08388, Section 1", accuracy=97.53),
        PublishedResult("Light CNN, model C", _LIGHT_CNN, eer=1.2),
        PublishedResult("FaceNet", _FACENET, "200 M", 99.63),
        *(replace(result, source="the Siamese paper, Table II") for result in (_COSFACE, _ARCFACE)),
    ],
    "FF": [
        PublishedResult("Humans", _CFP, accuracy=96.24),
        PublishedResult("Zhao et al.", _ZHAO, accuracy=99.64, eer=0.54, auc=99.98),
    ],
    "FP": [
        PublishedResult("Deep features, the benchmark's baseline", _CFP, accuracy=84.91),
        PublishedResult("Humans", _CFP, accuracy=94.57),
        PublishedResult("Zhao et al.", _ZHAO, accuracy=96.01, eer=4.43, auc=99.00),
    ],
    "CACD": [PublishedResult("DeepVisage", _DEEPVISAGE, accuracy=99.13)],
}
