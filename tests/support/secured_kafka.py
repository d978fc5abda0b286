"""A broker as a careful operator runs it: TLS, logins, and nothing allowed but what an ACL grants."""

import base64
import json
import time
import uuid
from contextlib import contextmanager

import trustme
from confluent_kafka import admin
from cryptography.hazmat.primitives import serialization as forms

from tests.support.deployment import Deployment
from tests.support.services import free_ports, kafka_broker, scratch_folder, wait_for

# With a space, a comma and letters outside ASCII, all of which must reach the broker as they are.
PASSWORD = "cörrect horse,battery"
PLAIN_USER, PLAIN_PASSWORD = "plain", "staple-4711"
LIVE_TOPIC = {"message.timestamp.type": "LogAppendTime"}
_SECURITY = "org.apache.kafka.common.security"


@contextmanager
def secured_broker():
    sasl, mutual, misnamed, nowhere = (f"127.0.0.1:{port}" for port in free_ports(4))
    authority = trustme.CA()
    with scratch_folder() as folder:
        authority.cert_pem.write_to_path(folder / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        (folder / "broker.pem").write_bytes(pkcs8_pem(certificate))
        on_sasl = "listener.name.sasl_ssl"
        scram = f"{_SECURITY}.scram.ScramLoginModule required;"
        properties = {
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,"
            "SASL_SSL:SASL_SSL,SSL:SSL,MISNAMED:PLAINTEXT",
            "advertised.listeners": f"MISNAMED://{nowhere},SASL_SSL://{sasl},SSL://{mutual}",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "broker.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": folder / "ca.pem",
            "listener.name.ssl.ssl.client.auth": "required",
            "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/,DEFAULT",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
            f"{on_sasl}.scram-sha-256.sasl.jaas.config": scram,
            f"{on_sasl}.scram-sha-512.sasl.jaas.config": scram,
            f"{on_sasl}.plain.sasl.jaas.config": f"{_SECURITY}.plain.PlainLoginModule required "
            f'user_{PLAIN_USER}="{PLAIN_PASSWORD}";',
            f"{on_sasl}.oauthbearer.sasl.jaas.config": f"{_SECURITY}.oauthbearer.OAuthBearerLoginModule "
            'required unsecuredLoginStringClaim_sub="broker";',
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            # Whoever comes by the plain listener: the broker itself, and the tests as its administrator.
            "super.users": "User:ANONYMOUS",
            # Kafka's default, under which a careless question creates a topic with the wrong settings.
            "auto.create.topics.enable": "true",
        }
        with kafka_broker(f"SASL_SSL://{sasl},SSL://{mutual},MISNAMED://{misnamed}", properties) as server:
            yield SecuredBroker(server, authority, folder / "ca.pem", (sasl, mutual, misnamed))


def pkcs8_pem(certificate):
    """Java reads a key in no other form."""
    key = forms.load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pem = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    return pem + certificate.cert_chain_pems[0].bytes()


class SecuredBroker:
    def __init__(self, server, authority, ca_file, addresses):
        self.server, self.authority, self.ca_file = server, authority, ca_file
        self.sasl_address, self.mutual_address, self.misnamed_address = addresses


def _done(futures):
    return [future.result(60) for future in futures.values()]


class Account(Deployment):
    """A new user with no rights yet. Commands log in as it; `send` and `read` are the administrator's."""

    def __init__(self, broker, database_url, monkeypatch, folder):
        super().__init__(broker.server.address, database_url, monkeypatch)
        self.broker, self.user = broker, f"user-{uuid.uuid4().hex[:8]}"
        self.group = self.kafka.telemetry_prefix.partition(".")[0]
        self.secret_file, self.log = folder / "secret", folder / "commands.log"
        self._monkeypatch, self._folder = monkeypatch, folder
        self.admin = admin.AdminClient({"bootstrap.servers": broker.server.address, "log_level": 0})
        self.configure(bootstrap_servers=broker.sasl_address, tls="true", ca_file=broker.ca_file)

    def configure(self, **kafka):
        for key, value in kafka.items():
            self._monkeypatch.setenv(f"WARPVANE_KAFKA_{key.upper()}", str(value))

    def set_password(self, password, bits=512):
        kind = admin.ScramCredentialInfo(admin.ScramMechanism[f"SCRAM_SHA_{bits}"], 4096)
        upsertion = admin.UserScramCredentialUpsertion(self.user, kind, password.encode())
        _done(self.admin.alter_user_scram_credentials([upsertion]))
        self._settle()

    def use_scram(self, bits=512):
        self.set_password(PASSWORD, bits)
        self.secret_file.write_text(f"{PASSWORD}\n", "utf-8")
        self.configure(sasl_mechanism=f"SCRAM-SHA-{bits}", username=self.user, password_file=self.secret_file)
        return self

    def use_plain(self):
        self.user = PLAIN_USER
        # As Notepad saves it.
        self.secret_file.write_text(f"{PLAIN_PASSWORD}\r\n", "utf-8-sig")
        self.configure(sasl_mechanism="PLAIN", username=self.user, password_file=self.secret_file)
        return self

    def use_token(self, lifetime_s=3600):
        """An unsigned JWT, which Kafka's own validator checks for its subject and its dates."""
        now_s = int(time.time())
        parts = {"alg": "none"}, {"sub": self.user, "iat": now_s - 7200, "exp": now_s + lifetime_s}
        encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts)
        self.secret_file.write_text(".".join(encoded) + ".\n")
        self.configure(sasl_mechanism="OAUTHBEARER", token_file=self.secret_file)
        return self

    def use_certificate(self, authority=None):
        issued = (authority or self.broker.authority).issue_cert("client.invalid", common_name=self.user)
        issued.private_key_pem.write_to_path(self.secret_file)
        issued.cert_chain_pems[0].write_to_path(cert_file := self._folder / "client.pem")
        self.configure(
            bootstrap_servers=self.broker.mutual_address, cert_file=cert_file, key_file=self.secret_file
        )
        return self

    def allow(self, name, *operations, kind="TOPIC"):
        """On everything whose name starts with `name`."""
        bindings = [
            admin.AclBinding(kind, name, "PREFIXED", f"User:{self.user}", "*", operation, "ALLOW")
            for operation in operations
        ]
        _done(self.admin.create_acls(bindings))
        self._settle()
        return self

    def allow_everything(self):
        return self.allow(self.group, "ALL").allow(self.group, "READ", kind="GROUP")

    def create(self, topic, config=None, partitions=1):
        _done(self.admin.create_topics([admin.NewTopic(topic, partitions, config=config or {})]))
        wait_for(lambda: topic in self.topics(), topic)

    def topics(self):
        return set(self.admin.list_topics(timeout=60).topics)

    def config_of(self, topic):
        (entries,) = _done(self.admin.describe_configs([admin.ConfigResource("TOPIC", topic)]))
        return {name: entry.value for name, entry in entries.items()}

    def _settle(self):
        """The broker applies the controller's changes in order, so a later topic shows that it has ours."""
        self.create(f"marker-{uuid.uuid4().hex}")
