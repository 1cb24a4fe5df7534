#include "layers/records/signature.h"

#include <sys/file.h>

#include "support/io.h"

#define ALGORITHM "ed25519 "
#define KEY_AT (sizeof(ALGORITHM) - 1)
#define SIGNATURE_AT (KEY_AT + 2 * sizeof(struct public_key) + 1)
#define LINE_BYTES (SIGNATURE_AT + 2 * sizeof(struct signature) + 1)

/* The first line keeps a signature that was made for another purpose from counting here. */
#define MESSAGE_START "layerfs-signature 1\n" ID_PREFIX
#define MESSAGE_BYTES (sizeof(MESSAGE_START) - 1 + ID_HEX_DIGITS + 1)

struct message {
	char text[MESSAGE_BYTES + 1];
};

static struct message message_for(const struct layerfs_id *id)
{
	struct message message;

	snprintf(message.text, sizeof(message.text), MESSAGE_START "%s\n", id_hex(id).text);
	return message;
}

static int add_signer(signer_list *signers, const struct signer *signer, struct layerfs_error *err)
{
	size_t at = 0;
	int order = 1;

	while (at < signers->count &&
	       (order = memcmp(&signers->items[at].key, &signer->key, sizeof(signer->key))) < 0)
		at++;
	if (order == 0)
		return 0;
	if (signers->count == MAX_SIGNATURES)
		return error_set(err, -E2BIG, "a snapshot has at most %zu signatures, its limit",
				 MAX_SIGNATURES);
	if (array_reserve(signers, 1) < 0)
		return error_no_memory(err);
	memmove(signers->items + at + 1, signers->items + at,
		(signers->count - at) * sizeof(*signer));
	signers->items[at] = *signer;
	signers->count++;
	return 0;
}

/* Whether the line holds a signature of @message, whatever algorithm it names. */
static bool parse_line(const char *line, size_t len, const struct message *message,
		       struct signer *signer)
{
	return len == LINE_BYTES &&
	       hex_decode(signer->key.bytes, line + KEY_AT, sizeof(signer->key)) &&
	       line[SIGNATURE_AT - 1] == ' ' &&
	       hex_decode(signer->signature.bytes, line + SIGNATURE_AT,
			  sizeof(signer->signature)) &&
	       line[len - 1] == '\n' &&
	       signature_matches(&signer->key, message->text, MESSAGE_BYTES, &signer->signature);
}

/* A word other than ours, then a blank. */
static bool is_of_other_algorithm(const char *line, size_t len)
{
	size_t word = 0;

	while (word < len && line[word] &&
	       strchr("abcdefghijklmnopqrstuvwxyz0123456789-", line[word]))
		word++;
	return word > 0 && word < len && line[word] == ' ' &&
	       (word + 1 != KEY_AT || memcmp(line, ALGORITHM, KEY_AT) != 0);
}

int signers_parse(signer_list *signers, const char *record, size_t len, const struct layerfs_id *id,
		  struct layerfs_error *err)
{
	const struct message message = message_for(id);
	int bad = 0;

	if (len > MAX_SIGNATURE_RECORD_BYTES)
		return 1;
	while (len > 0) {
		const char *newline = memchr(record, '\n', len);
		size_t line_len = newline ? (size_t)(newline + 1 - record) : len;
		struct signer signer;
		bool holds = parse_line(record, line_len, &message, &signer);
		int ret = 0;

		if (holds && memcmp(record, ALGORITHM, KEY_AT) == 0)
			ret = add_signer(signers, &signer, err);
		else if (holds || !is_of_other_algorithm(record, line_len))
			bad++;
		if (ret < 0)
			return ret;
		record += line_len;
		len -= line_len;
	}
	return bad;
}

int signers_load(signer_list *signers, const struct layerfs_store *store,
		 const struct layerfs_id *id, struct layerfs_error *err)
{
	CLEANUP(freep) char *record = NULL;
	size_t len;
	int ret = store_read(store, AREA_SIGNATURES, id_hex(id).text, MAX_SIGNATURE_RECORD_BYTES,
			     &record, &len, err);

	if (ret == -ENOENT)
		return 0;
	if (ret == -EFBIG || ret == -EBADMSG || (ret == 0 && len == 0))
		return 1;
	return ret < 0 ? ret : signers_parse(signers, record, len, id, err);
}

int signers_format(const signer_list *signers, char **record, size_t *len,
		   struct layerfs_error *err)
{
	char *text = calloc(signers->count * LINE_BYTES + 1, 1);

	if (!text)
		return error_no_memory(err);
	for (size_t i = 0; i < signers->count; i++) {
		const struct signer *signer = &signers->items[i];
		char *line = text + i * LINE_BYTES;

		memcpy(line, ALGORITHM, sizeof(ALGORITHM));
		hex_encode(line + KEY_AT, signer->key.bytes, sizeof(signer->key));
		line[SIGNATURE_AT - 1] = ' ';
		hex_encode(line + SIGNATURE_AT, signer->signature.bytes, sizeof(signer->signature));
		line[LINE_BYTES - 1] = '\n';
	}
	*record = text;
	*len = signers->count * LINE_BYTES;
	return 0;
}

int signers_check(const signer_list *signers, const struct trust *trust,
		  const struct layerfs_id *id, struct layerfs_error *err)
{
	for (size_t i = 0; i < signers->count; i++)
		if (trust_has(trust, &signers->items[i].key))
			return 0;
	return error_set(err, -EBADMSG, "snapshot %s: %s; have it signed with 'layerfs sign'",
			 id_hex(id).text,
			 signers->count ? "it has no signature by a trusted key, only by others"
					: "it has no valid signature");
}

int signers_save(signer_list *signers, struct layerfs_store *store, const struct layerfs_id *id,
		 struct layerfs_error *err)
{
	CLEANUP(closedirp) DIR *lock = open_directory(store->area_fds[AREA_SIGNATURES], ".");
	CLEANUP(staging_freep) struct staging *staging = NULL;
	CLEANUP(freep) char *record = NULL;
	size_t len;
	int ret;

	/* Two signers at once must not lose each other's line. */
	if (!lock || flock(dirfd(lock), LOCK_EX) < 0)
		return error_errno(err, "cannot lock the signatures of store %s", store->path);
	ret = signers_load(signers, store, id, err);
	if (ret >= 0)
		ret = signers_format(signers, &record, &len, err);
	if (ret == 0)
		ret = staging_begin(store, &staging, err);
	if (ret == 0)
		ret = staging_put(staging, AREA_SIGNATURES, id_hex(id).text, record, len, err);
	/* NOLINTNEXTLINE(clang-analyzer-unix.Malloc) */
	return ret < 0 ? ret : staging_publish(staging, err);
}

int layerfs_sign(struct layerfs_snapshot *snapshot, const char *key_path, struct layerfs_error *err)
{
	const struct layerfs_id *id = layerfs_snapshot_id(snapshot);
	CLEANUP(signing_key_freep) struct signing_key *key = NULL;
	CLEANUP(array_freep) signer_list signers = { 0 };
	struct signer signer;
	int ret = signing_key_load(key_path, &key, err);

	if (ret < 0)
		return ret;
	signer.key = *signing_key_public(key);
	ret = signature_make(key, message_for(id).text, MESSAGE_BYTES, &signer.signature, err);
	if (ret == 0)
		ret = add_signer(&signers, &signer, err);
	return ret < 0 ? ret : signers_save(&signers, snapshot_store(snapshot), id, err);
}

int snapshot_check_trust(const struct layerfs_store *store, const struct layerfs_id *id,
			 const struct trust *trust, struct layerfs_error *err)
{
	CLEANUP(array_freep) signer_list signers = { 0 };
	int ret = signers_load(&signers, store, id, err);

	return ret < 0 ? ret : signers_check(&signers, trust, id, err);
}
