#include "cli/output.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "cli/progress_bar.h"
#include "support/cleanup.h"

#define LINE_BYTES 2048

static int failure; /* to write a result */
static json_t *report;
static struct layerfs_error last_error; /* under the lock of stderr */

void print_json(json_t *value)
{
	if (!value && !failure)
		failure = -ENOMEM;
	json_decref(TAKE_VALUE(report, value));
}

/* Programs rely on these names. */
static const char *failure_code(int code)
{
	static const struct {
		const char *name;
		int errors[10];
	} codes[] = {
		{ "usage", { -BAD_USAGE } },
		{ "not_found", { ENOENT, ESRCH } },
		{ "conflict", { ESTALE, EEXIST, EBUSY, ENOTEMPTY, EALREADY } },
		{ "no_space", { ENOSPC, EDQUOT } },
		{ "denied", { EACCES, EPERM, EROFS, EKEYREJECTED } },
		{ "unreachable",
		  { ETIMEDOUT, EHOSTUNREACH, ENOLINK, EREMOTE, EREMOTEIO, ECONNREFUSED, ECONNRESET,
		    ENOTCONN, ECONNABORTED } },
		{ "damaged", { EBADMSG } },
		{ "wrong_key", { ENOKEY } },
		{ "ambiguous", { ENOTUNIQ } },
		{ "too_large", { E2BIG, EFBIG, ENAMETOOLONG } },
		{ "unsupported", { ENOTSUP, EPROTONOSUPPORT, ENOSYS } },
		{ "invalid", { EINVAL, EMEDIUMTYPE, EISDIR, ENOTDIR } },
		{ "interrupted", { ECANCELED } },
	};

	for (size_t i = 0; i < ARRAY_SIZE(codes); i++)
		for (const int *error = codes[i].errors; *error; error++)
			if (*error == -code)
				return codes[i].name;
	return "failed";
}

void print_json_end(int result, const char *message)
{
	const char *code = result < 0 ? failure_code(result) : NULL;
	json_auto_t *object = TAKE_PTR(report) ?: (code ? json_object() : NULL);

	if (!object && !code)
		return;
	if (code)
		json_put(&object, "error",
			 json_pack("{ss so}", "code", code, "message",
				   json_text(*message ? message : last_error.message)));
	/* In ASCII, no label can steer a terminal. */
	if (json_dumpf(object, stdout, JSON_REAL_PRECISION(15) | JSON_ENSURE_ASCII) < 0 && !failure)
		failure = object ? negative_errno() : -ENOMEM;
	putchar('\n');
}

json_t *json_text(const char *text)
{
	return text ? json_string(printable(text).text) : json_null();
}

json_t *json_texts(const char *const *texts, size_t count)
{
	json_t *array = json_array();

	for (size_t i = 0; i < count; i++)
		json_append(&array, json_text(texts[i]));
	return array;
}

json_t *json_id(const struct layerfs_id *id)
{
	return id ? json_string(id_text(id).text) : json_null();
}

void json_append(json_t **array, json_t *value)
{
	if (json_array_append_new(*array, value) < 0)
		json_decref(TAKE_PTR(*array));
}

void json_put(json_t **object, const char *key, json_t *value)
{
	if (json_object_set_new(*object, key, value) < 0)
		json_decref(TAKE_PTR(*object));
}

void print_snapshot_id(const struct invocation *call, const struct layerfs_id *id)
{
	progress_bar_stop();
	if (call->json)
		print_json(json_pack("{so}", "id", json_id(id)));
	else
		printf("%s\n", id_text(id).text);
}

int flush_results(struct layerfs_error *err)
{
	errno = 0;
	if ((fflush(stdout) != 0 || ferror(stdout)) && !failure)
		failure = negative_errno();
	return failure ? error_cause(err, failure, "cannot write to standard output") : 0;
}

static void print_line(const char *prefix, const char *message)
{
	/* Where both go to one file, they keep their order. */
	if (ftrylockfile(stdout) == 0) {
		flush_results(NULL);
		funlockfile(stdout);
	}
	flockfile(stderr);
	progress_bar_erase();
	fprintf(stderr, "%s%s\n", prefix, printable(message).text);
	funlockfile(stderr);
}

void print_error(const char *message)
{
	print_line("layerfs: ", message);
	flockfile(stderr);
	snprintf(last_error.message, sizeof(last_error.message), "%s", message);
	funlockfile(stderr);
}

void print_warning(void *unused, const char *message)
{
	(void)unused;
	print_line("layerfs: warning: ", message);
}

void print_note(const struct invocation *call, const char *format, ...)
{
	char message[LINE_BYTES];
	va_list values;

	if (call->quiet)
		return;
	va_start(values, format);
	vsnprintf(message, sizeof(message), format, values);
	va_end(values);
	print_line("", message);
}

struct phrase counted(uint64_t count, const char *noun)
{
	struct phrase out;

	snprintf(out.text, sizeof(out.text), "%" PRIu64 " %s%s", count, noun,
		 count == 1 ? "" : "s");
	return out;
}

struct id_text id_text(const struct layerfs_id *id)
{
	struct id_text out;

	layerfs_id_format(id, out.text);
	return out;
}

struct id_text id_digits(const struct layerfs_id *id)
{
	struct id_text out;

	hex_encode(out.text, id->bytes, sizeof(id->bytes));
	return out;
}

struct printable printable(const char *text)
{
	struct printable out;

	text_printable(out.text, sizeof(out.text), text);
	return out;
}
