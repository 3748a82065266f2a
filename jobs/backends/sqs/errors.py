"""What each of AWS's errors means: try again, it may have happened, or somebody must change something."""

from __future__ import annotations

from botocore import exceptions

from jobs.core.errors import BrokerUnavailable, ConfigError, Error, InvalidJob, SendTimeout

_MISSING = {"QueueDoesNotExist", "NonExistentQueue", "NotFound"}
_DENIED = {"AccessDenied", "AuthorizationError"}
_EXPIRED = {"ExpiredToken", "RequestExpired", "TokenRefreshRequired"}
_STRANGER = {
    "InvalidClientTokenId", "UnrecognizedClient", "SignatureDoesNotMatch", "InvalidSignature", "InvalidSecurity",
    "IncompleteSignature", "MissingAuthenticationToken",
}  # fmt: skip
_LATER = {"OverLimit", "QueueDeletedRecently", "ConcurrentAccess", "RequestTimeout", "ServiceUnavailable"}
_INVALID = {
    "InvalidMessageContents", "InvalidParameterValue", "InvalidParameter", "ParameterValueInvalid",
    "BatchRequestTooLong", "EmptyBatchRequest", "ReceiptHandleIsInvalid", "MessageNotInflight",
}  # fmt: skip
_NOT_SENT = (exceptions.ConnectionError, exceptions.CredentialRetrievalError)
_NO_LOGIN = "Give boto3 credentials: a role, AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."


class Missing(ConfigError):
    """The queue or the topic does not exist."""


class Denied(ConfigError):
    """The account lacks a right."""


class Exists(ConfigError):
    """Another process has made the queue meanwhile, with other attributes."""


class NoLogin(ConfigError):
    """There are no credentials, or AWS does not know them."""


class Expired(BrokerUnavailable):
    """The credentials have run out, and new ones may be on their way."""


def of_exception(error: Exception, action: str, subject: str) -> Error:
    """`action` is named as in IAM, such as "sqs:SendMessage". SendTimeout says that it may have been done."""
    if isinstance(error, exceptions.ClientError):
        said, status = error.response["Error"], error.response["ResponseMetadata"].get("HTTPStatusCode", 400)
        return of_code(said.get("Code") or str(status), said.get("Message", ""), status, action, subject)
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return NoLogin(f"There are no AWS credentials. {_NO_LOGIN}")
    text = f"AWS cannot be reached for {action}: {error!s:.300}"
    if isinstance(error, _NOT_SENT) and not isinstance(error, exceptions.SSLError):
        return BrokerUnavailable(text)
    if isinstance(error, exceptions.BotoCoreError) and not isinstance(
        error, exceptions.HTTPClientError | exceptions.SSLError | exceptions.IncompleteReadError
    ):
        return NoLogin(f"boto3 cannot be used: {error!s:.300}")
    return SendTimeout(text)


def of_code(code: str, message: str, status: int, action: str, subject: str) -> Error:
    """SQS has an older and a newer spelling for most codes."""
    kind = code.removeprefix("AWS.SimpleQueueService.").removesuffix("Exception")
    said = f"{action} on {subject} failed with {code}: {message:.300}"
    if "Throttl" in kind or kind in _LATER or status == 429:
        return BrokerUnavailable(said)
    if kind in _EXPIRED:
        return Expired(f"The AWS credentials have expired, or this machine's clock is wrong. {said}")
    if kind in _MISSING:
        return Missing(f"{subject} does not exist. Run `jobsctl declare MODULE`, or apply the Terraform.")
    if kind in _DENIED:
        return Denied(
            f"This AWS account may not {action} on {subject}. See: jobsctl topology MODULE --terraform"
        )
    if kind in _STRANGER:
        return NoLogin(f"AWS does not accept these credentials ({code}). {_NO_LOGIN}")
    if kind in ("QueueNameExists", "QueueAlreadyExists"):
        return Exists(said)
    if status >= 500:
        return SendTimeout(said)
    return InvalidJob(said) if kind in _INVALID else ConfigError(said)
