#include "layers/remote/mark.h"

#include "layers/records/confidential.h"
#include "support/parallel.h"

struct inquiry {
	struct remote *remote;
	const struct layerfs_id *snapshot;
	const struct backoff *policy;
	int answer;
};

/* Returns 1 for a mark, and 0 for other bytes. */
static int ask(const struct inquiry *inquiry, const char *name, struct layerfs_error *err)
{
	const struct remote_object object = remote_object(AREA_SIGNATURES, name);
	struct remote *remote = inquiry->remote;
	CLEANUP(array_freep) byte_list text = { 0 };

	return RETRY(try, inquiry->policy, err,
		     remote->ops->get(remote, &object, KIB, &text, try, err))
		       ?: text.count == strlen(CONFIDENTIAL_TEXT) &&
				  memcmp(text.items, CONFIDENTIAL_TEXT, text.count) == 0;
}

static int ask_for_mark(struct inquiry *inquiry, struct layerfs_error *err)
{
	inquiry->answer = ask(inquiry, confidential_name(inquiry->snapshot).text, err);
	return backoff_gave_up(inquiry->answer) ? inquiry->answer : 0;
}

/* A server in trouble also denies what it must have. */
static int ask_for_manifest(const struct inquiry *inquiry, struct layerfs_error *err)
{
	const struct remote_object object =
		remote_object(AREA_SNAPSHOTS, id_hex(inquiry->snapshot).text);
	uint64_t size = UNKNOWN_SIZE;
	char first;
	int ret = RETRY(try, inquiry->policy, err,
			remote_read_start(inquiry->remote, &object, &first, 1, &size, try, err));

	if (ret == -ENOENT || ret == -EACCES)
		return error_context(err, REMOTE_AWAY, "%s", object.path);
	return backoff_gave_up(ret) ? ret : 0;
}

static int ask_for_both(void *inquiry, size_t index, struct layerfs_error *err)
{
	return index == 0 ? ask_for_mark(inquiry, err) : ask_for_manifest(inquiry, err);
}

/* Some say 403 of any missing file, or send a page. Then a name that no store has fares alike. */
static int check_means_absent(const struct inquiry *inquiry, struct layerfs_error *err)
{
	char name[ID_HEX_DIGITS + sizeof(".absent")];
	int ret;

	snprintf(name, sizeof(name), "%s.absent", id_hex(inquiry->snapshot).text);
	ret = ask(inquiry, name, err);
	if (ret == inquiry->answer || backoff_gave_up(ret))
		return ret == inquiry->answer ? 0 : ret;
	return error_set(err, REMOTE_AWAY, "the server withholds signatures/%s",
			 confidential_name(inquiry->snapshot).text);
}

/* One denial may be a passing one. */
static int ask_server(struct inquiry *inquiry, struct layerfs_error *err)
{
	int ret = ask_for_mark(inquiry, err);

	if (ret == 0 && inquiry->answer != 1)
		ret = parallel_for(2, 2, ask_for_both, inquiry, err);
	if (ret < 0 || inquiry->answer == 1 || inquiry->answer == -ENOENT)
		return ret ?: inquiry->answer == 1;
	return check_means_absent(inquiry, err);
}

static int ask_directory(struct inquiry *inquiry, struct layerfs_error *err)
{
	ask_for_mark(inquiry, err);
	return inquiry->answer == -ENOENT ? 0 : MIN(inquiry->answer, 0) ?: 1;
}

int remote_has_mark(struct remote *remote, const struct layerfs_id *snapshot,
		    const struct backoff *policy, struct layerfs_error *err)
{
	struct inquiry inquiry = { remote, snapshot, .policy = policy };
	int ret;

	if (remote->kind == REMOTE_OCI)
		return 0;
	ret = remote->http ? RETRY(try, policy, err, ask_server(&inquiry, err))
			   : ask_directory(&inquiry, err);
	return ret < 0 ? error_context(err, ret, "cannot tell whether the snapshot is confidential")
		       : ret;
}
