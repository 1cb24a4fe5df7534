#include "layers/remote/backends/sidecar.h"

#include <fcntl.h>

#include "layers/remote/http/url.h"
#include "layers/store/staging.h"
#include "support/io.h"

#define MAX_NOTE_BYTES (4 * MIB)

struct sidecar_name {
	char text[ID_HEX_DIGITS + 32];
};

static struct sidecar_name sidecar_name(const struct sidecar_key *sidecar, const char *topic)
{
	struct sidecar_name name;

	snprintf(name.text, sizeof(name.text), "%s.%s", id_hex(&sidecar->layer).text, topic);
	return name;
}

char *sidecar_read(const struct sidecar_key *sidecar, const char *topic)
{
	size_t len, skipped = strlen(sidecar->encoding.text) + 1;
	CLEANUP(freep) char *text = NULL;

	if (store_read(sidecar->store, AREA_PARTIAL, sidecar_name(sidecar, topic).text,
		       MAX_NOTE_BYTES, &text, &len, NULL) < 0 ||
	    len < skipped || !string_starts(text, sidecar->encoding.text))
		return NULL;
	return strdup(text + skipped);
}

void sidecar_write(const struct sidecar_key *sidecar, const char *topic, const char *text)
{
	CLEANUP(freep) char *note = string_format("%s\n%s", sidecar->encoding.text, text);
	CLEANUP(staging_freep) struct staging *staging = NULL;

	if (note && staging_begin(sidecar->store, &staging, NULL) == 0 &&
	    staging_put(staging, AREA_PARTIAL, sidecar_name(sidecar, topic).text, note,
			strlen(note), NULL) == 0)
		staging_publish(staging, NULL);
}

void sidecar_write_private(const struct sidecar_key *sidecar, const char *topic, const char *text)
{
	CLEANUP(freep) char *note = string_format("%s\n%s", sidecar->encoding.text, text);
	CLEANUP(closep) int fd = -1;

	sidecar_remove(sidecar, topic);
	fd = openat(sidecar->store->area_fds[AREA_PARTIAL], sidecar_name(sidecar, topic).text,
		    O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (note && fd >= 0)
		write_all(fd, note, strlen(note));
}

void sidecar_remove(const struct sidecar_key *sidecar, const char *topic)
{
	unlinkat(sidecar->store->area_fds[AREA_PARTIAL], sidecar_name(sidecar, topic).text, 0);
}
