/* From what a caller of <layerfs/remote.h> writes to what a push, a pull and a fetch work with. */
#include "layers/remote/transfer.h"

#include "layers/lazy/lazy.h"
#include "layers/remote/backends/remote.h"
#include "layers/store/tag.h"
#include "support/address.h"
#include "support/options.h"

/* True if @text is oci:DIR, as skopeo takes it, and DIR is such a layout. */
static bool parse_oci_layout(const char *text, struct remote_name *name)
{
	if (!string_starts(text, OCI_LAYOUT_PREFIX) || string_starts(text, "oci://"))
		return false;
	text += strlen(OCI_LAYOUT_PREFIX);
	return remote_name_parse(text, strlen(text), name, NULL) == 0 &&
	       name->kind == REMOTE_DIRECTORY && is_oci_layout(name->location);
}

/* @tag, which may be NULL, stands in if @text names no snapshot. */
static int parse_remote(const char *text, const char *tag, struct remote_name *name,
			struct layerfs_error *err)
{
	const bool is_url = string_starts(text + strcspn(text, ": \t/"), "://");
	struct address meant;

	if (!parse_oci_layout(text, name)) {
		if (!is_url && address_is_likely(text, &meant))
			return error_set(err, -EINVAL,
					 "that remote would be a local directory; did you mean %s? "
					 "For a directory, put ./ before its name",
					 meant.url);
		if (remote_name_parse(text, strlen(text), name, err) < 0)
			return -EINVAL;
	}
	name->tag_is_implied = tag && !name->tag[0] && !name->pinned;
	return name->tag_is_implied ? remote_name_set_tag(name, tag, err) : 0;
}

int layerfs_remote_check(const char *remote, const char *tag, struct layerfs_error *err)
{
	struct remote_name name;

	return parse_remote(remote, tag, &name, err);
}

int layerfs_push(struct layerfs_store *store, const char *name, const char *remote,
		 const struct layerfs_push_options *given, struct layerfs_transfer_report *report,
		 struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *own = NULL;
	CLEANUP(layerfs_snapshot_closep) struct layerfs_snapshot *snapshot = NULL;
	int ret = OPTIONS_CHECK(given, LAYERFS_TRANSFER_PLAIN_HTTP | LAYERFS_PUSH_FORCE, err);
	const struct transfer_options options = {
		.timeout_ms = timeout_or(given->timeout_ms, REMOTE_DEFAULT_TIMEOUT_MS),
		.plain_http = given->flags & LAYERFS_TRANSFER_PLAIN_HTTP,
		.force = given->flags & LAYERFS_PUSH_FORCE,
	};
	const bool is_tag = tag_read(store, name, &(struct layerfs_id){ 0 }, NULL) == 0;
	struct layerfs_transfer_report unwanted;
	struct remote_name parsed;

	if (ret == 0)
		ret = parse_remote(remote, is_tag ? name : NULL, &parsed, err);
	if (ret == 0)
		ret = store_reopen(store, &own, err)
			      ?: layerfs_snapshot_open(own, name, &snapshot, err);
	return ret < 0 ? ret : remote_push(snapshot, &parsed, &options, report ?: &unwanted, err);
}

int layerfs_pull(struct layerfs_store *store, const char *remote, const char *tag,
		 const struct layerfs_pull_options *given, struct layerfs_transfer_report *report,
		 struct layerfs_error *err)
{
	CLEANUP(layerfs_store_closep) struct layerfs_store *own = NULL;
	CLEANUP(trust_clear) struct trust trust = { 0 };
	struct remote_name parsed, mirrors[LAYERFS_MAX_MIRRORS];
	int ret = OPTIONS_CHECK(given, LAYERFS_TRANSFER_PLAIN_HTTP | LAYERFS_PULL_LAZY, err);
	struct transfer_options options = {
		.timeout_ms = timeout_or(given->timeout_ms, REMOTE_DEFAULT_TIMEOUT_MS),
		.plain_http = given->flags & LAYERFS_TRANSFER_PLAIN_HTTP,
		.lazy = given->flags & LAYERFS_PULL_LAZY,
		.trust = given->trust ? &trust : NULL,
		.mirrors = mirrors,
	};
	struct layerfs_transfer_report unwanted;

	if (ret == 0)
		ret = layerfs_tag_check(tag, err) ?: parse_remote(remote, tag, &parsed, err);
	for (const char *const *text = given->mirrors; ret == 0 && text && *text; text++) {
		if (options.mirror_count == LAYERFS_MAX_MIRRORS)
			return error_set(err, -E2BIG, "a pull takes at most %d mirrors",
					 LAYERFS_MAX_MIRRORS);
		ret = parse_remote(*text, NULL, &mirrors[options.mirror_count++], err);
	}
	for (const char *const *path = given->trust; ret == 0 && path && *path; path++)
		ret = trust_load(&trust, *path, err);
	if (ret == 0)
		ret = store_reopen(store, &own, err);
	return ret < 0 ? ret : remote_pull(own, &parsed, tag, &options, report ?: &unwanted, err);
}

static void stop_fetching(void *lazy)
{
	lazy_detach(lazy);
}

int layerfs_store_fetch_on_demand(struct layerfs_store *store, uint64_t timeout_ms,
				  struct layerfs_error *err)
{
	const struct lazy_options options = {
		.timeout_ms = timeout_or(timeout_ms, REMOTE_DEFAULT_TIMEOUT_MS), .has_user = true
	};
	struct lazy *lazy;
	int ret = store->fetcher ? error_set(err, -EALREADY, "the store fetches on demand already")
				 : lazy_attach(store, &options, &lazy, err);

	if (ret == 0) {
		store->fetcher = lazy;
		store->stop_fetcher = stop_fetching;
	}
	return ret;
}
