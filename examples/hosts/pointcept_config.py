# PTv3 on nuScenes with the head. Copy this file into Pointcept's configs/nuscenes/.
_base_ = ["./semseg-pt-v3m1-0-base.py"]

model = dict(type="GMMNIGSegmentor", ignore_index=-1)
test = dict(type="GMMNIGTester")
