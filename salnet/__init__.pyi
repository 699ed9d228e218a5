from . import report as report
from . import sklearn as sklearn
from .features.backbone import BackboneSettings as BackboneSettings
from .features.cells import Cells as Cells
from .features.fisher.extractor import ColourSettings as ColourSettings
from .features.fisher.extractor import FisherSettings as FisherSettings
from .features.fisher.extractor import LayoutSettings as LayoutSettings
from .features.fusion import FusionSettings as FusionSettings
from .features.ica.extractor import IcaSettings as IcaSettings
from .features.sift.settings import SiftSettings as SiftSettings
from .methods.anomaly.settings import AnomalySettings as AnomalySettings
from .methods.nbnn.settings import NBNNSettings as NBNNSettings
from .methods.svm.latent_svm import SaliencyLatentSVM as SaliencyLatentSVM
from .methods.svm.lightning import BlockCoordinateDescent as BlockCoordinateDescent
from .methods.svm.settings import SaliencySettings as SaliencySettings
from .methods.svm.settings import SolverSettings as SolverSettings
from .methods.svm.settings import SVMSettings as SVMSettings
from .model.classifier import Classifier as Classifier
from .model.export import export as export
from .model.serialization import load as load
from .model.serialization import save as save
from .model.settings import DecisionSettings as DecisionSettings
from .model.verdict import Verdict as Verdict
from .training.head import fit_head as fit_head
from .training.pipeline import fit as fit
from .utils.errors import SalnetError as SalnetError

__version__: str
