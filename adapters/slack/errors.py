"""Classifies the Web API's error codes."""

from fnmatch import fnmatchcase

from ...domain.failure import Failure, FailureKind

_MIGRATION_CODES = "org_login_required team_added_to_org"
"""The whole workspace is unavailable while it moves to an Enterprise organisation."""
_REJECTION_PATTERNS: dict[FailureKind, str] = {
    "rate_limit": "ratelimited rate_limited message_limit_exceeded",
    "auth": """not_authed invalid_auth token_expired token_revoked account_inactive not_allowed_token_type accesslimited
        two_factor_setup_required metadata_must_be_sent_from_app""",
    "permission": """missing_scope not_in_channel no_permission is_archived is_inactive restricted_action*
        *access_denied messages_tab_disabled cant_update_message cant_delete_message cant_delete_file edit_window_closed
        cannot_dm_bot posting_to_channel_denied team_access_not_granted user_disabled slack_connect_*_blocked
        file_uploads_*disabled app_access_restricted channel_is_limited_access method_not_supported_for_channel_type
        user_not_visible message_not_owned_by_app delete_not_allowed file_deleting_disabled storage_limit_reached
        user_not_in_channel enterprise_is_restricted is_bot app_cannot_join_channel user_is_external_guest no_access
        not_reactable thread_locked too_many_emoji too_many_reactions file_upload_quota_exceeded deprecated_endpoint
        method_deprecated unknown_method send_on_behalf_not_allowed invalid_user_combination""",
    "not_found": """channel_not_found message_not_found thread_not_found user_not_found file_not_found file_deleted
        invalid_channel invalid_channel_id team_not_found file_is_deleted no_reaction [Ee]xpired?url used_url""",
    "invalid_payload": """no_text msg_too_long msg_blocks_too_* invalid_blocks* invalid_attachments too_many_attachments
        invalid_metadata_* metadata_too_large markdown_text_conflict block_mismatch invalid_arg* invalid_thread_ts
        invalid_chunks cannot_reply_to_message channel_type_not_supported missing_recipient_* missing_argument
        file_type_not_allowed file_upload_size_restricted not_subscribed_to_* attachment_payload_limit_exceeded
        too_many_contact_cards invalid_name bad_timestamp no_item_specified invalid_array_arg invalid_charset
        invalid_form_data invalid_post_type missing_post_type missing_file_data *blocked_file_type
        markdown_text_*required cannot_provide_both_* streaming_mode_mismatch cant_broadcast_message no_dual_broadcast_*
        *_too_large file_share_limit_reached max_file_sharing_exceeded invalid_cursor invalid_ts_*""",
    "conflict": "streaming_state_conflict message_not_in_streaming_state stopped_by_user already_reacted",
    "transient": f"request_timeout external_channel_migrating {_MIGRATION_CODES}",
}
_UNKNOWN_OUTCOME_CODES = ("fatal_error", "internal_error", "service_unavailable", "update_failed", "file_update_failed")


def classify_error(code: str, required_scope: str | None, retry_after: float | None) -> Failure:
    """`Failure.detail` starts with `code`. An unrecognised code is an unknown outcome."""
    detail = f"{code} (needs {required_scope})" if required_scope else code
    for kind, patterns in _REJECTION_PATTERNS.items():
        if any(fnmatchcase(code, pattern) for pattern in patterns.split()):
            return Failure(
                kind, detail, not_posted=True, retry_after=retry_after, outage=code in _MIGRATION_CODES.split()
            )
    if code in _UNKNOWN_OUTCOME_CODES:
        return Failure("transient", detail, outage=code == "service_unavailable")
    return Failure("unknown", detail)
