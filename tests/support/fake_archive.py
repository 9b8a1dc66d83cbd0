"""A fake of the public image archive: a local S3 server and the index of its series."""

import boto3
import pandas
from moto.server import ThreadedMotoServer

from tests.support.images import encode_dicom_file

BUCKET = "open-data"


class FakeArchive:
    """Serves the published objects at `address` while it is entered as a context manager."""

    def __init__(self):
        self.objects = {}  # The published content, by key.
        self._index_rows = []
        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)

    def __enter__(self):
        self._server.start()
        host, port = self._server.get_host_and_port()
        self.address = f"http://{host}:{port}"
        self._s3 = boto3.client(
            "s3",
            endpoint_url=self.address,
            region_name="us-east-1",
            aws_access_key_id="test",
            aws_secret_access_key="test",
        )
        self._s3.create_bucket(Bucket=BUCKET, ACL="public-read")
        return self

    def __exit__(self, *_):
        self._server.stop()

    def publish(self, key, content):
        """Make `content` the correct content of `key`, and serve it."""
        self.objects[key] = content
        self.serve(key, content)

    def serve(self, key, content):
        """Serve `content` for `key` until restore(). None makes the object missing."""
        if content is None:
            self._s3.delete_object(Bucket=BUCKET, Key=key)
        else:
            self._s3.put_object(Bucket=BUCKET, Key=key, Body=content, ACL="public-read")

    def restore(self):
        """Serve the published content of every object again."""
        for key, content in self.objects.items():
            self.serve(key, content)

    def add_series(self, prefix, patient_id, images, collection="ct_colonography"):
        """Publish `images` as `prefix`/0.dcm, `prefix`/1.dcm and so on, and index the series."""
        series_uid = f"2.25.{len(self._index_rows) + 1}"
        size_bytes = 0
        for index, image in enumerate(images):
            image.PatientID = patient_id
            image.SeriesInstanceUID = series_uid
            content = encode_dicom_file(image)
            self.publish(f"{prefix}/{index}.dcm", content)
            size_bytes += len(content)
        self._index_rows.append(
            {
                "collection_id": collection,
                "PatientID": patient_id,
                "StudyInstanceUID": f"{series_uid}.1",
                "SeriesInstanceUID": series_uid,
                "Modality": "CT",
                "instanceCount": len(images),
                "series_size_MB": size_bytes / 1e6,
                "aws_bucket": BUCKET,
                "series_aws_url": f"s3://{BUCKET}/{prefix}/*",
            }
        )

    def write_index(self, path):
        """Write the index as a Parquet file, and return `path`."""
        pandas.DataFrame(self._index_rows).to_parquet(path)
        return path
