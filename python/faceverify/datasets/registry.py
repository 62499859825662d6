"""The data sets that `fetch_data` supports, with the origin of every URL and checksum.

This module imports no third-party library.
"""

from dataclasses import dataclass, field

SCIKIT_LEARN = "scikit-learn 1.9, sklearn/datasets/_lfw.py"
TORCHVISION = "github.com/pytorch/vision, torchvision/datasets/celeba.py"
_LFW_FILES = {  # name -> figshare ID and SHA-256
    "lfw.tgz": (5976018, "055f7d9c632d7370e6fb4afc7468d40f970c34a80d4c6f50ffec63f5a8d536c0"),
    "lfw-funneled.tgz": (5976015, "b47c8422c8cded889dc5a13418c4bc2abbda121092b3533a83306f90d900100a"),
    "pairs.txt": (5976006, "ea42330c62c92989f9d7c03237ed5d591365e89b3e649747777b70e692dc1592"),
    "pairsDevTrain.txt": (5976012, "1d454dada7dfeca0e7eab6f65dc4e97a6312d44cf142207be28d688be92aabfa"),
    "pairsDevTest.txt": (5976009, "7cb06600ea8b2814ac26e946201cdb304296262aad67d046a16a7ec85d0ff87c"),
}
_INSIGHTFACE_PAIR_COUNTS = {"cfp_fp": 7_000, "lfw": 6_000, "agedb_30": 6_000, "calfw": 6_000, "cplfw": 6_000}


@dataclass(frozen=True)
class PublishedFile:
    """One file of a data set. `checksum` is `algorithm:digest`, and `source` cites its origin and that of `urls`.

    An archive is extracted into the subdirectory `unpack_to`. Any other file is copied under its `name`.
    """

    name: str
    checksum: str | None
    source: str
    urls: tuple[str, ...] = ()
    unpack_to: str | None = None


@dataclass(frozen=True)
class DatasetSpec:
    """The description of a published data set.

    `layout` is a key of `layout_check.LAYOUTS`, and `counts` are the counts that a complete copy has.
    """

    title: str
    credit: str
    terms: str
    location: str
    layout: str
    files: tuple[PublishedFile, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)


def _define_lfw(title: str, archive_name: str) -> DatasetSpec:
    files = []
    for name in (archive_name, "pairs.txt", "pairsDevTrain.txt", "pairsDevTest.txt"):
        figshare_id, sha256 = _LFW_FILES[name]
        urls = (f"https://ndownloader.figshare.com/files/{figshare_id}",)
        unpack_to = "lfw" if name == archive_name else None
        files.append(PublishedFile(name, f"sha256:{sha256}", SCIKIT_LEARN, urls, unpack_to))
    return DatasetSpec(
        title=title,
        credit="Huang, Ramesh, Berg and Learned-Miller, UMass technical report 07-49",
        terms="none stated",
        location="scikit-learn's copy on figshare; the authors' site has been offline since 2025",
        files=tuple(files),
        layout="lfw",
        counts={"images": 13_233, "identities": 5_749, "pairs": 6_000},
    )


def _define_archive(url: str, checksum: str, source: str) -> tuple[PublishedFile, ...]:
    """Return the files of a data set that is one archive at `url`, extracted into the data set's directory."""
    return (PublishedFile(url.rpartition("/")[2], checksum, source, (url,), unpack_to=""),)


def _define_celeba_file(name: str, md5: str, unpack_to: str | None = None) -> PublishedFile:
    return PublishedFile(name, f"md5:{md5}", TORCHVISION, unpack_to=unpack_to)


DATASETS = {
    "lfw": _define_lfw("Labeled Faces in the Wild", "lfw.tgz"),
    "lfw-funneled": _define_lfw("Labeled Faces in the Wild, aligned by funneling", "lfw-funneled.tgz"),
    "cfp": DatasetSpec(
        title="Celebrities in Frontal-Profile",
        credit="Sengupta, Chen, Castillo, Patel, Chellappa and Jacobs, WACV 2016",
        terms="none stated",
        location="http://www.cfpw.io/",
        files=_define_archive(
            "http://www.cfpw.io/cfp-dataset.zip",
            "sha256:666b87635e6af028177ac72a85f03099fac263baf09c21f333fa445f930f65b1",
            "github.com/gigioneggiando/biometric-template-leakage, scripts/data/download_cfp.py",
        ),
        layout="cfp",
        counts={"images": 7_000, "identities": 500, "FF pairs": 7_000, "FP pairs": 7_000},
    ),
    "orl": DatasetSpec(
        title="The ORL (AT&T) Database of Faces",
        credit="Olivetti Research Laboratory; Samaria and Harter, 1994",
        terms="attribution as above",
        location="http://www.cl.cam.ac.uk/research/dtg/attarchive/facedatabase.html",
        files=_define_archive(
            "http://www.idiap.ch/software/bob/data/bob/att_faces.zip",
            "md5:6efb25cb0d40755e9492b9c012e3348d",
            "github.com/bioidiap/bob.bio.base, src/bob/bio/base/database/atnt.py",
        ),
        layout="identity_directories",
        counts={"images": 400, "identities": 40},
    ),
    "celeba": DatasetSpec(
        title="CelebA",
        credit="Liu, Luo, Wang and Tang, ICCV 2015",
        terms="non-commercial research only, derived data included; the images may not be redistributed",
        location="http://mmlab.ie.cuhk.edu.hk/projects/CelebA.html",
        files=(
            _define_celeba_file(
                "img_align_celeba.zip", "00d2c5bc6d35e252742224ab0c1e8fcb", unpack_to="img_align_celeba"
            ),
            _define_celeba_file("identity_CelebA.txt", "32bd1bd63d3c78cd57e08160ec5ed1e2"),
            _define_celeba_file("list_eval_partition.txt", "d32c9cbf5e040fd4025c592c306e6668"),
        ),
        layout="celeba",
        counts={"images": 202_599, "identities": 10_177},
    ),
    "cacd": DatasetSpec(
        title="CACD-VS, the verification subset of the Cross-Age Celebrity Dataset",
        credit="Chen, Chen and Hsu, ECCV 2014",
        terms="academic research only",
        location="http://bcsiriuschen.github.io/CARC/",
        files=(PublishedFile("CACD_VS.tar", None, "github.com/bcsiriuschen/CARC, README.md", unpack_to="CACD_VS"),),
        layout="cacd",
        counts={"images": 8_000},
    ),
    "msceleb": DatasetSpec(
        title="MS-Celeb-1M",
        credit="Guo, Zhang, Hu, He and Gao, ECCV 2016",
        terms="those under which you obtained your copy",
        location="none; its authors withdrew it in 2019",
        layout="msceleb",
    ),
    "insightface": DatasetSpec(
        title="InsightFace's packs (lfw.bin, cfp_fp.bin, train.rec and others)",
        credit="InsightFace, and the authors of each packed set",
        terms="non-commercial research only, and each packed set's own",
        location="github.com/deepinsight/insightface, recognition/_datasets_/README.md",
        layout="insightface",
        counts={f"pairs in {name}.bin": count for name, count in _INSIGHTFACE_PAIR_COUNTS.items()},
    ),
}
