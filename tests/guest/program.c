/* Stands for a vendor's program that names its threads and pins nothing. Linked statically, it is also a whole image.
 *
 * Each argument, and each word that is written to the FIFO in $ORDERS, is one order:
 *   NAME      start a thread that sleeps       +NAME     start a thread that spins
 *   -NAME     end the first such thread        OLD=NEW   have it take another name
 *   NAME/     have it start a child, which keeps the name that it inherits
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum order { NONE, END, RENAME, CHILD };

static struct worker {
    char name[16];
    int spins;
    _Atomic enum order order;
} workers[256];
static int count;

static void *sleep_for_ever(void *unused)
{
    for (;;)
        pause();
    return unused;
}

static void *work(void *argument)
{
    struct worker *self = argument;
    pthread_t child;

    pthread_setname_np(pthread_self(), self->name);
    for (enum order order; (order = self->order) != END;) {
        if (order == RENAME)
            pthread_setname_np(pthread_self(), self->name);
        if (order == CHILD)
            pthread_create(&child, NULL, sleep_for_ever, NULL);
        if (order != NONE)
            self->order = NONE;
        if (!self->spins)
            usleep(200000);
    }
    return NULL;
}

static struct worker *find(const char *name)
{
    for (int i = 0; i < count; i++)
        if (workers[i].order != END && !strcmp(workers[i].name, name))
            return &workers[i];
    exit(2);
}

static void obey(char *word)
{
    char *mark = strpbrk(word, "=/");
    struct worker *worker;
    pthread_t thread;

    if (*word == '-') {
        find(word + 1)->order = END;
    } else if (mark) {
        enum order order = *mark == '=' ? RENAME : CHILD;

        *mark = 0;
        worker = find(word);
        if (order == RENAME)
            snprintf(worker->name, sizeof worker->name, "%s", mark + 1);
        worker->order = order;
    } else {
        worker = &workers[count++];
        worker->spins = *word == '+';
        snprintf(worker->name, sizeof worker->name, "%s", word + worker->spins);
        pthread_create(&thread, NULL, work, worker);
    }
}

int main(int argc, char **argv)
{
    const char *path = getenv("ORDERS");
    char word[64];

    for (int i = 1; i < argc; i++)
        obey(argv[i]);
    if (path) {
        mkfifo(path, 0600);
        for (FILE *orders = fopen(path, "r+"); fscanf(orders, "%63s", word) == 1;)
            obey(word);
    }
    sleep_for_ever(NULL);
}
